// Reading a displacement field between its nodes. Beyond its edges, a field keeps its last values.
#pragma once

#include "lanes.h"

namespace drrsim::DRRSIM_TARGET {

// A vector for each lane, as its three components.
struct Triple {
  Float parts[3];
  DRRSIM_INLINE Float& operator[](int axis) { return parts[axis]; }
  DRRSIM_INLINE Float operator[](int axis) const { return parts[axis]; }
};

template <class Function>
DRRSIM_INLINE Triple by_axis(Function value_on) {
  return {{value_on(0), value_on(1), value_on(2)}};
}

DRRSIM_INLINE Triple operator-(const Triple& a, const Triple& b) {
  return by_axis([&](int axis) { return a[axis] - b[axis]; });
}

DRRSIM_INLINE Triple lerp(const Triple& from, const Triple& to, Float share) {
  return by_axis([&](int axis) { return lerp(from[axis], to[axis], share); });
}

DRRSIM_INLINE Float dot(const Triple& a, const Triple& b) {
  return fma(a[0], b[0], fma(a[1], b[1], a[2] * b[2]));
}

DRRSIM_INLINE Triple cross(const Triple& a, const Triple& b) {
  return by_axis([&](int axis) {
    const int next = (axis + 1) % 3, last = (axis + 2) % 3;
    return fma(a[next], b[last], -a[last] * b[next]);
  });
}

// start + row · vector, for one row of a matrix.
DRRSIM_INLINE Float add_product(Float start, const float* row, const Triple& vector) {
  return fma(splat(row[0]), vector[0], fma(splat(row[1]), vector[1], fma(splat(row[2]), vector[2], start)));
}

DRRSIM_INLINE Triple transform(const float (&affine)[3][4], const Triple& point) {
  return by_axis([&](int axis) { return add_product(splat(affine[axis][3]), affine[axis], point); });
}

DRRSIM_INLINE const float* nodes_of(const Fields& fields, int field) {
  const int64 nodes = int64(fields.size[kX]) * fields.size[kY] * fields.size[kZ];
  return fields.nodes + max(0, min(field, fields.count - 1)) * nodes * kNodeFloats;
}

// The first of the eight nodes round a point of the grid, and the point's place among them.
DRRSIM_INLINE Int node_below(const Fields& fields, const Triple& point, Triple& share) {
  const Triple at = transform(fields.node_from_index, point);
  Int index = splat(0);
  DRRSIM_UNROLL
  for (int axis = kZ; axis >= kX; --axis) {
    const int first = fields.first[axis], last = first + fields.size[axis] - 1;
    const Float inside = clamp(at[axis], splat(float(first)), splat(float(last)));
    const Int cell = min(truncate(inside), splat(last - 1));
    share[axis] = inside - to_float(cell);
    index = index * fields.size[axis] + (cell - first);
  }
  return index;
}

// Where the field takes a point of the grid. Both are in the grid's indices.
DRRSIM_INLINE Triple displaced(const Fields& fields, const float* nodes, const Triple& point) {
  const int64 row = int64(fields.size[kX]) * kNodeFloats, plane = row * fields.size[kY];
  Triple share;
  const NodeIndices indices(node_below(fields, point, share));
  const auto along_x = [&](int64 offset) {
    Triple low, high;
    gather_node_pairs(nodes + offset, indices, low.parts, high.parts);
    return lerp(low, high, share[kX]);
  };
  const Triple near = lerp(along_x(0), along_x(row), share[kY]);
  const Triple mm = lerp(near, lerp(along_x(plane), along_x(plane + row), share[kY]), share[kZ]);
  return by_axis([&](int axis) { return add_product(point[axis], fields.index_per_mm[axis], mm); });
}

}  // namespace drrsim::DRRSIM_TARGET
