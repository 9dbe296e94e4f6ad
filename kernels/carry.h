// Where a displacement field carries single points, and how that moves them on the panel.
#pragma once

#include "cube.h"

namespace drrsim::DRRSIM_TARGET {

DRRSIM_INLINE Triple spread(const float* vector) {
  return by_axis([&](int axis) { return splat(vector[axis]); });
}

DRRSIM_INLINE Triple advanced(const Triple& point, const Triple& step, Float count) {
  return by_axis([&](int axis) { return fma(step[axis], count, point[axis]); });
}

// The weights with which three vectors add up to `sum`.
DRRSIM_INLINE Triple solve(const Triple& first, const Triple& second, const Triple& third,
                           const Triple& sum) {
  const Float per_volume = reciprocal(dot(first, cross(second, third)));
  return {{dot(sum, cross(second, third)) * per_volume, dot(sum, cross(third, first)) * per_volume,
           dot(sum, cross(first, second)) * per_volume}};
}

// The point that the field takes to `goal`, by Newton's method. A step that does not help is halved.
DRRSIM_INLINE Triple preimage(const Fields& fields, const float* nodes, const Triple& goal, Triple point) {
  constexpr float kNearSquared = 0.05f * 0.05f, kProbe = 0.25f;
  Triple miss = goal - displaced(fields, nodes, point);
  Float trust = splat(1.0f);
  for (int round = 0; round < 64; ++round) {
    const Mask is_far = dot(miss, miss) > kNearSquared;
    if (!any(is_far)) break;
    const auto change = [&](int probed) {
      const Triple probe = by_axis([&](int axis) { return point[axis] + (axis == probed ? kProbe : 0.0f); });
      return displaced(fields, nodes, probe) - (goal - miss);
    };
    const Triple next = advanced(point, solve(change(kX), change(kY), change(kZ), miss), trust * kProbe);
    const Triple next_miss = goal - displaced(fields, nodes, next);
    const Mask helps = is_far & (dot(next_miss, next_miss) < dot(miss, miss));
    point = by_axis([&](int axis) { return helps ? next[axis] : point[axis]; });
    miss = by_axis([&](int axis) { return helps ? next_miss[axis] : miss[axis]; });
    trust = helps ? min(2.0f * trust, splat(1.0f)) : 0.5f * trust;
  }
  return point;
}

// A point's pixel, right and down from the panel's centre, and its depth, which is positive past the source.
DRRSIM_INLINE Triple seen_in(const View& view, const Triple& point) {
  const float* fan = view.direction.per_column;
  const bool is_parallel = fan[kX] == 0 && fan[kY] == 0 && fan[kZ] == 0;
  const PanelVector& steps = is_parallel ? view.point : view.direction;
  const Triple along = spread(view.direction.center);
  const Triple origin = advanced(spread(view.point.center), along, splat(is_parallel ? 0.0f : view.source_t));
  const Triple seen = solve(spread(steps.per_column), spread(steps.per_row), along, point - origin);
  const Float depth = is_parallel ? splat(1.0f) : seen[2];
  return {{seen[0] / depth, seen[1] / depth, depth}};
}

template <int tile_px>
DRRSIM_INLINE void carry_tile(const CarryArguments& arguments, int index) {
  const Panel& panel = arguments.panel;
  const Fields& fields = arguments.fields;
  const Tile tile = tile_at(panel, tile_px, tile_px, index);
  const float* nodes = nodes_of(fields, int(arguments.field_of_image[tile.image]));
  for_each_run(tile.rows, tile.columns, [&](int row, int column) {
    const int count = tile.columns - column;
    row += tile.top, column += tile.left;
    const Triple point = by_axis(
        [&](int axis) { return load(arguments.points + pixel_offset(panel, axis, row, column), count); });
    const Triple goal =
        arguments.inverts ? preimage(fields, nodes, point, point) : displaced(fields, nodes, point);
    float* moves = arguments.moves + 3 * pixel_offset(panel, tile.image, 0, 0);
    DRRSIM_UNROLL
    for (int axis = 0; axis < 3; ++axis)
      store(moves + pixel_offset(panel, axis, row, column), goal[axis] - point[axis], count);
  });
}

// Each pixel's step to where its tissue lies in the resting image: a mean over its ray, weighted by
// attenuation.
template <int tile_px>
DRRSIM_INLINE void flow_tile(const FlowArguments& arguments, int index) {
  constexpr int kMostSteps = 1024;
  const Panel& panel = arguments.panel;
  const Tile tile = tile_at(panel, tile_px, tile_px, index);
  const View& view = arguments.views[tile.image];
  const float* nodes = nodes_of(arguments.fields, view.field);
  for_each_run(tile.rows, tile.columns, [&](int row, int column) {
    const int count = tile.columns - column;
    row += tile.top, column += tile.left;
    const Float down = splat(float(row) - panel.center_row);
    const Float right = to_float(column + lane_index()) - panel.center_column;
    const Triple point = by_axis([&](int axis) { return component_at(view.point, axis, down, right); });
    const Triple direction =
        by_axis([&](int axis) { return component_at(view.direction, axis, down, right); });
    Float enter = splat(view.source_t), leave = splat(view.detector_t);
    DRRSIM_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      keep_between(splat(view.hull.low[axis]), splat(view.hull.high[axis]), point[axis],
                   reciprocal(direction[axis]), enter, leave);
    }
    const Float step = 1.0f / sqrt(dot(direction, direction));
    Float total = splat(0.0f), moved[2] = {total, total};
    for (int taken = 0; taken < kMostSteps; ++taken) {
      const Float along = fma(splat(float(taken) + 0.5f), step, enter);
      if (!any(along < leave)) break;
      const Triple source = displaced(arguments.fields, nodes, advanced(point, direction, along));
      const Triple seen = seen_in(view, source);
      const Mask counts = (along < leave) & (seen[2] > 0.0f);
      const Float weight = cube_at(arguments.grid, source).value();
      total = counts ? total + weight : total;
      moved[0] = counts ? fma(seen[0] - right, weight, moved[0]) : moved[0];
      moved[1] = counts ? fma(seen[1] - down, weight, moved[1]) : moved[1];
    }
    float* flow = arguments.flow + 2 * pixel_offset(panel, tile.image, 0, 0);
    DRRSIM_UNROLL
    for (int axis = 0; axis < 2; ++axis)
      store(flow + pixel_offset(panel, axis, row, column), moved[axis] / max(total, splat(1e-6f)), count);
  });
}

}  // namespace drrsim::DRRSIM_TARGET
