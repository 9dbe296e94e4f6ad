// Reading a volume, and its slopes, at any point.
#pragma once

#include "ray.h"

namespace drrsim::DRRSIM_TARGET {

// The eight values round a point, by side in z, y and x, and the point's place among them.
struct Cube {
  Float values[2][2][2];
  Triple share;

  DRRSIM_INLINE Float along_z(int y, int x) const {
    return lerp(values[0][y][x], values[1][y][x], share[kZ]);
  }
  DRRSIM_INLINE Float along_x(int y) const { return lerp(along_z(y, 0), along_z(y, 1), share[kX]); }
  DRRSIM_INLINE Float value() const { return lerp(along_x(0), along_x(1), share[kY]); }

  DRRSIM_INLINE Triple slopes() const {
    const auto x_rise = [&](int y) { return along_z(y, 1) - along_z(y, 0); };
    const auto z_rise = [&](int y) {
      return lerp(values[1][y][0] - values[0][y][0], values[1][y][1] - values[0][y][1], share[kX]);
    };
    return {{lerp(x_rise(0), x_rise(1), share[kY]), along_x(1) - along_x(0),
             lerp(z_rise(0), z_rise(1), share[kY])}};
  }
};

template <class Body>
DRRSIM_INLINE void for_each_corner(Body body) {
  DRRSIM_UNROLL
  for (int corner = 0; corner < 8; ++corner) body(corner >> 2, corner >> 1 & 1, corner & 1);
}

DRRSIM_INLINE Float corner_weight(const Triple& share, int z, int y, int x) {
  const auto on = [&](int axis, int side) { return side ? share[axis] : 1.0f - share[axis]; };
  return on(kZ, z) * on(kY, y) * on(kX, x);
}

// In counts. A point before the grid gets the first cell, so its slope towards that is not zero.
DRRSIM_INLINE Cube cube_at(const Grid& grid, const Triple& point) {
  const Triple inside = by_axis([&](int axis) {
    return clamp(point[axis], splat(0.0f), splat(float(grid.size[axis] - kBorderAfter)));
  });
  Cube cube;
  cube.share = by_axis([&](int axis) { return fraction(inside[axis]); });
#ifdef DRRSIM_CUDA
  if (grid.texture) {
    const Triple first = inside - cube.share;
    for_each_corner([&](int z, int y, int x) {
      cube.values[z][y][x] = fetch_counts(grid.texture, first[kX] + x, first[kY] + y, first[kZ] + z);
    });
    return cube;
  }
#endif
  const Int index =
      truncate(inside[kX]) * grid.stride[kX] + truncate(inside[kY]) * grid.stride[kY] + truncate(inside[kZ]);
  DRRSIM_UNROLL
  for (int column = 0; column < 4; ++column) {
    const int y = column / 2, x = column % 2;
    Int low, high;
    gather_pairs(grid.voxels + y * grid.stride[kY] + x * grid.stride[kX], index, low, high);
    cube.values[0][y][x] = to_float(low), cube.values[1][y][x] = to_float(high);
  }
  return cube;
}

DRRSIM_INLINE bool is_extended(const Grid& grid, int axis, int end) {
  return end ? grid.last_plane[axis] >= grid.size[axis] : grid.first_plane[axis] < 0;
}

DRRSIM_INLINE int voxels_along(const Grid& grid, int axis) {
  return grid.size[axis] - kBorderBefore - kBorderAfter;
}

// A caller's values, read as if they had a grid's border.
struct ValueGrid {
  const Grid& grid;
  const Values& values;

  // The two voxels round a coordinate.
  struct Sides {
    Int offsets[2];
    Mask exist[2];
    Float share;
  };

  DRRSIM_INLINE Sides sides(int axis, Float coordinate) const {
    const int count = voxels_along(grid, axis);
    const Float inside = clamp(coordinate, splat(-1.0f), splat(float(grid.size[axis])));
    const Int low = round_down(inside);
    Sides found;
    found.share = inside - to_float(low);
    DRRSIM_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Int index = low + (side - kBorderBefore);
      found.offsets[side] = clamp(index, splat(0), splat(count - 1)) * values.stride[axis];
      found.exist[side] = (index >= (is_extended(grid, axis, 0) ? -kMaxSide : 0)) &
                          (index < (is_extended(grid, axis, 1) ? 2 * kMaxSide : count));
    }
    return found;
  }

  DRRSIM_INLINE int plane_offset(int axis, int plane) const {
    return values.first + clamp(plane - kBorderBefore, 0, voxels_along(grid, axis) - 1) * values.stride[axis];
  }

  // Gives `body` each corner's sides, its offset and whether it exists. Returns the point's place.
  template <class Body>
  DRRSIM_INLINE Triple visit(const Triple& point, Body body) const {
    const Sides on[] = {sides(kX, point[kX]), sides(kY, point[kY]), sides(kZ, point[kZ])};
    const Triple share{{on[kX].share, on[kY].share, on[kZ].share}};
    for_each_corner([&](int z, int y, int x) {
      body(z, y, x, share, values.first + on[kZ].offsets[z] + on[kY].offsets[y] + on[kX].offsets[x],
           on[kZ].exist[z] & on[kY].exist[y] & on[kX].exist[x]);
    });
    return share;
  }
};

DRRSIM_INLINE Cube cube_at(const ValueGrid& volume, const Triple& point) {
  Cube cube;
  cube.share = volume.visit(point, [&](int z, int y, int x, const Triple&, Int offset, Mask exists) {
    cube.values[z][y][x] = exists ? gather(volume.values.voxels, offset) : splat(0.0f);
  });
  return cube;
}

}  // namespace drrsim::DRRSIM_TARGET
