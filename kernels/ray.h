// Ray set-up: from a pixel to the voxel planes that its ray crosses.
#pragma once

#include "field.h"

namespace drrsim::DRRSIM_TARGET {

constexpr int kMissed = -1;

// A ray, followed along the grid axis on which it moves fastest. `depth` is the coordinate on that axis, so
// voxel planes lie at whole depths. `a` and `b` are the two other coordinates, in the order x, y, z.
struct Ray {
  Int axis;  // kMissed if the ray meets nothing.
  Float a_at_zero, a_slope;
  Float b_at_zero, b_slope;
  Float low_end, high_end;           // The depths of the source and the detector, sorted.
  Mask low_is_joint, high_is_joint;  // Whether another segment of a bent ray goes on from there.
  Float entry, exit;                 // The same of its ends in the hull.
  Int first_plane, last_plane;
  Float mm_per_plane;
};

DRRSIM_INLINE constexpr int a_axis(int axis) { return axis == kX ? kY : kX; }
DRRSIM_INLINE constexpr int b_axis(int axis) { return axis == kZ ? kY : kZ; }

DRRSIM_INLINE Float component_at(const PanelVector& vector, int axis, Float row, Float column) {
  return fma(row, splat(vector.per_row[axis]),
             fma(column, splat(vector.per_column[axis]), splat(vector.center[axis])));
}

DRRSIM_INLINE bool may_meet_grid(const View& view, int top, int left, int rows, int columns) {
  return top <= view.last_row && top + rows > view.first_row && left <= view.last_column &&
         left + columns > view.first_column;
}

// Whether a rectangle's rays are worth casting. The target's are wanted even outside the field.
DRRSIM_INLINE bool is_wanted(const Panel& panel, const View& view, bool is_target, int top, int left,
                             int rows, int columns) {
  // From the centre to the rectangle, widened by a pixel so that rounding cannot lose one.
  const auto gap = [](float center, int first, int count) {
    return max(max(float(first - 1) - center, center - float(first + count)), 0.0f);
  };
  const float down = gap(panel.center_row, top, rows), right = gap(panel.center_column, left, columns);
  return may_meet_grid(view, top, left, rows, columns) &&
         (is_target || down * down + right * right <= panel.field_radius_squared);
}

// From a vector's x, y and z to its coordinates on the hull's other slabs.
DRRSIM_INLINE void add_diagonals(Float (&vector)[kHullSlabs]) {
  DRRSIM_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    vector[3 + 2 * axis] = vector[axis] + vector[(axis + 1) % 3];
    vector[4 + 2 * axis] = vector[axis] - vector[(axis + 1) % 3];
  }
}

// Finite, since a ray along a slab would otherwise give 0 × infinity on its face.
DRRSIM_INLINE Float reciprocal(Float speed) { return 1.0f / (abs(speed) < 1e-20f ? splat(1e-20f) : speed); }

// Narrows enter … leave to where start + t · speed lies between `low` and `high`.
DRRSIM_INLINE void keep_between(Float low, Float high, Float start, Float per_speed, Float& enter,
                                Float& leave) {
  const Float low_t = (low - start) * per_speed, high_t = (high - start) * per_speed;
  enter = max(min(low_t, high_t), enter), leave = min(max(low_t, high_t), leave);
}

DRRSIM_INLINE Float length_mm(const Grid& grid, const Float* step) {
  Float length_squared = splat(0.0f);
  DRRSIM_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    const float* mm = grid.mm_per_index[axis];
    const Float part = step[kX] * mm[kX] + step[kY] * mm[kY] + step[kZ] * mm[kZ];
    length_squared = fma(part, part, length_squared);
  }
  return sqrt(length_squared);
}

// No other ray is marched.
DRRSIM_INLINE Mask is_finite(const Ray& ray) {
  return abs(ray.a_at_zero) + abs(ray.b_at_zero) + ray.mm_per_plane < 1e30f;
}

// The ray point + t · direction, which can meet matter only from enter_t to leave_t. It follows the axis on
// which its speed times `favour` is greatest.
DRRSIM_INLINE Ray ray_between(const Grid& grid, const Float* point, const Float* direction,
                              const float (&favour)[3], Float source_t, Float detector_t, Float enter_t,
                              Float leave_t, Float mm_per_t) {
  const auto merit = [&](int axis) { return abs(direction[axis]) * favour[axis]; };
  const Mask along_z = merit(kZ) > max(merit(kX), merit(kY)), along_x = (!along_z) & (merit(kX) > merit(kY));
  const auto on_axis = [&](auto x, auto y, auto z) { return along_z ? z : along_x ? x : y; };
  const Float depth = on_axis(point[kX], point[kY], point[kZ]);
  const Float speed = on_axis(direction[kX], direction[kY], direction[kZ]);

  Ray ray;
  ray.low_is_joint = ray.high_is_joint = Mask{};
  ray.a_slope = (along_x ? direction[kY] : direction[kX]) / speed;
  ray.b_slope = (along_z ? direction[kY] : direction[kZ]) / speed;
  ray.a_at_zero = fma(-depth, ray.a_slope, along_x ? point[kY] : point[kX]);
  ray.b_at_zero = fma(-depth, ray.b_slope, along_z ? point[kY] : point[kZ]);
  ray.mm_per_plane = mm_per_t / abs(speed);

  const Float source = fma(source_t, speed, depth);
  const Float detector = fma(detector_t, speed, depth);
  ray.low_end = min(source, detector);
  ray.high_end = max(source, detector);

  const auto plane_on_axis = [&](const int (&planes)[3]) {
    return to_float(on_axis(splat(planes[kX]), splat(planes[kY]), splat(planes[kZ])));
  };
  const Float first = plane_on_axis(grid.first_plane), last = plane_on_axis(grid.last_plane);
  const Float entry = fma(enter_t, speed, depth), exit = fma(leave_t, speed, depth);
  ray.entry = min(entry, exit), ray.exit = max(entry, exit);
  ray.first_plane = round_down(clamp(ray.entry, first, last));
  ray.last_plane = round_down(clamp(ray.exit + 1.0f, first, last));
  const Mask hits = (enter_t < leave_t) & is_finite(ray);
  ray.axis = hits ? on_axis(splat(int(kX)), splat(int(kY)), splat(int(kZ))) : splat(kMissed);
  return ray;
}

// A pixel's line, point + t · direction, which lies in the view's hull from enter_t to leave_t.
struct Line {
  Triple point, direction;
  Float enter_t, leave_t;
};

// From the source to the detector, for a pixel this far from the panel's centre.
DRRSIM_INLINE Line unbounded_line(const View& view, Float down, Float right) {
  return {by_axis([&](int axis) { return component_at(view.point, axis, down, right); }),
          by_axis([&](int axis) { return component_at(view.direction, axis, down, right); }),
          splat(view.source_t), splat(view.detector_t)};
}

DRRSIM_INLINE Line line_of(const Panel& panel, const View& view, Int row, Int column) {
  Line line = unbounded_line(view, to_float(row) - panel.center_row, to_float(column) - panel.center_column);
  Float point[kHullSlabs], direction[kHullSlabs];
  DRRSIM_UNROLL
  for (int axis = 0; axis < 3; ++axis) point[axis] = line.point[axis], direction[axis] = line.direction[axis];
  add_diagonals(point), add_diagonals(direction);
  DRRSIM_UNROLL
  for (int slab = 0; slab < kHullSlabs; ++slab) {
    keep_between(splat(view.hull.low[slab]), splat(view.hull.high[slab]), point[slab],
                 reciprocal(direction[slab]), line.enter_t, line.leave_t);
  }
  return line;
}

// It follows the favoured axis, if there is one and that is nearly its fastest.
DRRSIM_INLINE Ray ray_along(const Grid& grid, const View& view, const Line& line,
                            int favoured_axis = kMissed) {
  const auto favour = [&](int axis) { return axis == favoured_axis ? 1.03f : 1.0f; };
  return ray_between(grid, line.point.parts, line.direction.parts, {favour(kX), favour(kY), favour(kZ)},
                     splat(view.source_t), splat(view.detector_t), line.enter_t, line.leave_t,
                     length_mm(grid, line.direction.parts));
}

DRRSIM_INLINE Ray make_ray(const Grid& grid, const Panel& panel, const View& view, Int row, Int column,
                           int favoured_axis = kMissed) {
  return ray_along(grid, view, line_of(panel, view, row, column), favoured_axis);
}

// Whether the source or the detector cuts into these planes.
DRRSIM_INLINE Mask ends_inside(const Ray& ray, Int first, Int last) {
  return (ray.low_end > to_float(first - 1)) | (ray.high_end < to_float(last + 1));
}

}  // namespace drrsim::DRRSIM_TARGET
