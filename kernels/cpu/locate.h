// Finds a deformed mask: its centroid, and the range of the field over it. One task takes one field.
#pragma once

#include "../field.h"
#include "../sampler.h"
#include "packet.h"

namespace drrsim::DRRSIM_TARGET {

struct Bounds {
  float low[3], high[3];
};

// The bounds of a box's image under a matrix, whose rows may end in an offset.
template <int columns>
DRRSIM_INLINE Bounds map_bounds(const float (&matrix)[3][columns], const Bounds& box) {
  Bounds mapped;
  for (int axis = 0; axis < 3; ++axis) {
    mapped.low[axis] = mapped.high[axis] = columns == 4 ? matrix[axis][columns - 1] : 0;
    for (int part = 0; part < 3; ++part) {
      const float a = matrix[axis][part] * box.low[part], b = matrix[axis][part] * box.high[part];
      mapped.low[axis] += min(a, b), mapped.high[axis] += max(a, b);
    }
  }
  return mapped;
}

// The points of the grid that displacements in this range could take into it.
DRRSIM_INLINE Bounds sources_of(const LocateArguments& arguments, const Bounds& range_mm) {
  const Bounds moves = map_bounds(arguments.fields.index_per_mm, range_mm);
  Bounds box;
  for (int axis = 0; axis < 3; ++axis) {
    box.low[axis] = -moves.high[axis];
    box.high[axis] = float(arguments.grid.size[axis] - kBorderAfter) - moves.low[axis];
  }
  return box;
}

DRRSIM_INLINE Bounds range_over(const Fields& fields, const float* nodes, const Bounds& box) {
  using Node = float __attribute__((vector_size(16)));
  const Bounds span = map_bounds(fields.node_from_index, box);
  int first[3], last[3];
  for (int axis = 0; axis < 3; ++axis) {
    const auto node_below = [&](float at) {
      return int(clamp(at, float(fields.first[axis]), float(fields.first[axis] + fields.size[axis] - 1)));
    };
    first[axis] = node_below(span.low[axis]) - fields.first[axis];
    last[axis] = node_below(span.high[axis] + 1) - fields.first[axis];
  }
  Node low = Node{} + 1e30f, high = -low;
  for (int z = first[kZ]; z <= last[kZ]; ++z) {
    for (int y = first[kY]; y <= last[kY]; ++y) {
      const float* row = nodes + (int64(z) * fields.size[kY] + y) * fields.size[kX] * kNodeFloats;
      for (int x = first[kX]; x <= last[kX]; ++x) {
        const Node node = load_lanes<Node>(row + x * kNodeFloats, kNodeFloats);
        low = min(node, low), high = max(node, high);
      }
    }
  }
  return {{low[0], low[1], low[2]}, {high[0], high[1], high[2]}};
}

DRRSIM_INLINE Float trilinear(const Grid& grid, const Triple& point) {
  const Triple at = by_axis([&](int axis) { return into_grid(point[axis], grid.size[axis]); });
  const Int index =
      truncate(at[kY]) * grid.stride[kY] + truncate(at[kX]) * grid.stride[kX] + truncate(at[kZ]);
  const auto along_z = [&](int offset) {
    Int low, high;
    gather_pairs(grid.voxels + offset, index, low, high);
    return lerp(to_float(low), to_float(high), fraction(at[kZ]));
  };
  const auto along_x = [&](int offset) {
    return lerp(along_z(offset), along_z(offset + grid.stride[kX]), fraction(at[kX]));
  };
  return lerp(along_x(0), along_x(grid.stride[kY]), fraction(at[kY]));
}

// Every step-th point of a box.
struct Lattice {
  int first[3], count[3], step = 1;

  DRRSIM_INLINE Lattice(const Bounds& box, float most_points) {
    for (int axis = 0; axis < 3; ++axis) {
      first[axis] = int(clamp(box.low[axis], -1e6f, 1e6f));
      count[axis] = max(int(clamp(box.high[axis], -1e6f, 1e6f)) - first[axis] + 1, 1);
    }
    // A side thinner than the step still takes one point, or a flat box would take far too many.
    const auto along = [&](int axis) { return max(float(count[axis]) / step, 1.0f); };
    while (along(kX) * along(kY) * along(kZ) > most_points) ++step;
  }

  // Lanes cover four columns of a few rows, which wastes fewer of them at the box's edge.
  template <class Body>
  DRRSIM_INLINE void for_each_in_plane(int z, Body body) const {
    for (int y = 0; y < count[kY]; y += step * kQuads) {
      for (int x = 0; x < count[kX]; x += step * 4) {
        const Int column = x + (lane_index() & 3) * step, row = y + (lane_index() >> 2) * step;
        const Triple point{
            {to_float(first[kX] + column), to_float(first[kY] + row), splat(float(first[kZ] + z))}};
        body(point, (column < count[kX]) & (row < count[kY]));
      }
    }
  }
};

// A field with few nodes, or one that turns, has a wide range even over a small box. Such a box is cut down
// to those of its points that the field takes near to the grid.
inline Bounds narrowed(const LocateArguments& arguments, const float* nodes, Bounds box) {
  constexpr float kNearSteps = 4;
  const int* size = arguments.grid.size;
  for (int round = 0; round < 24; ++round) {
    const Lattice lattice(box, max(float(size[kX]) * size[kY] * size[kZ], 2e4f) * 4);
    if (lattice.step <= 2) break;
    const float step = float(lattice.step);
    Bounds near{{1e30f, 1e30f, 1e30f}, {-1e30f, -1e30f, -1e30f}};
    for (int z = 0; z < lattice.count[kZ]; z += lattice.step) {
      lattice.for_each_in_plane(z, [&](const Triple& point, Mask is_near) {
        const Triple at = displaced(arguments.fields, nodes, point);
        for (int axis = 0; axis < 3; ++axis) {
          is_near &= (at[axis] > -kNearSteps * step) & (at[axis] < size[axis] + kNearSteps * step);
        }
        for (int axis = 0; axis < 3 && any(is_near); ++axis) {
          near.low[axis] = min(least(point[axis], is_near) - step, near.low[axis]);
          near.high[axis] = max(most(point[axis], is_near) + step, near.high[axis]);
        }
      });
    }
    if (near.low[kX] > near.high[kX]) break;
    box = near;
  }
  return box;
}

struct NoScratch {};

inline void locate_mask(const LocateArguments& arguments, int field, NoScratch&) {
  const Fields& fields = arguments.fields;
  const float* nodes = nodes_of(fields, field);
  Location& location = arguments.locations[field];
  Bounds range_mm;
  for (int axis = 0; axis < 3; ++axis) {
    range_mm.low[axis] = location.low_mm[axis], range_mm.high[axis] = location.high_mm[axis];
  }
  // A narrower range gives a smaller box, over which the range is narrower still.
  for (int round = 0; round < 4; ++round)
    range_mm = range_over(fields, nodes, sources_of(arguments, range_mm));

  const Lattice lattice(narrowed(arguments, nodes, sources_of(arguments, range_mm)), 3e7f);
  double mass = 0, moments[3]{};
  const auto sum = [](Float value) { return reduce(value, [](Float a, Float b) { return a + b; }); };
  for (int z = 0; z < lattice.count[kZ]; z += lattice.step) {
    Float plane_mass = splat(0.0f), x_moment = plane_mass, y_moment = plane_mass;
    lattice.for_each_in_plane(z, [&](const Triple& point, Mask is_inside) {
      const Float value =
          is_inside ? trilinear(arguments.grid, displaced(fields, nodes, point)) : splat(0.0f);
      plane_mass += value;
      x_moment = fma(value, point[kX] - float(lattice.first[kX]), x_moment);
      y_moment = fma(value, point[kY] - float(lattice.first[kY]), y_moment);
    });
    mass += sum(plane_mass);
    moments[kX] += sum(x_moment), moments[kY] += sum(y_moment), moments[kZ] += double(sum(plane_mass)) * z;
  }
  for (int axis = 0; axis < 3; ++axis) {
    location.centroid[axis] = float(lattice.first[axis] + moments[axis] / mass);
    location.low_mm[axis] = range_mm.low[axis], location.high_mm[axis] = range_mm.high[axis];
  }
}

}  // namespace drrsim::DRRSIM_TARGET
