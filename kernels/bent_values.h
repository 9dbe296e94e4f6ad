// Bent rays in even steps, with the field read at every one. That is slower than the chords of bend.h, but
// it takes any values, has derivatives, and can be run backwards exactly.
#pragma once

#include "values.h"

namespace drrsim::DRRSIM_TARGET {

// In each voxel that the straight ray crosses. Constant voxels have edges that only many samples resolve.
constexpr int kLeastBentSamples = 2, kSiddonBentSamples = 12;
constexpr float kMostBentSteps = 1 << 20;

template <int tile_px>
DRRSIM_INLINE void bent_values_tile(const VoxelArguments& arguments, int index) {
  const Grid& grid = arguments.grid;
  const Fields& fields = arguments.fields;
  const ValueGrid volume{grid, arguments.values};
  const bool reads = grid.voxels || grid.texture || volume.values.voxels;
  const bool derives = arguments.derivatives.images || arguments.adjoint.node_totals;
  for_each_run_of_tile<tile_px>(arguments.panel, index, [&](int image, int row, int column, int count) {
    const View& view = arguments.views[image];
    const int64 offset = pixel_offset(arguments.panel, image, row, column);
    const Line line = line_of(arguments.panel, view, splat(row), column + lane_index());
    const float* nodes = nodes_of(fields, view.field);
    const int samples =
        arguments.is_siddon ? kSiddonBentSamples : clamp(view.taps, kLeastBentSamples, kMaxTaps);
    const Float speed = max(abs(line.direction[kX]), max(abs(line.direction[kY]), abs(line.direction[kZ])));
    const Float step_t = 1.0f / (speed * float(samples)), mm_per_t = length_mm(grid, line.direction.parts);
    // Steps count from t = 0, so that the samples stay where they are when the field's reach changes.
    const auto step_at = [&](Float t) {
      return round_down(clamp(t / step_t, splat(-kMostBentSteps), splat(kMostBentSteps)));
    };
    const Int last = step_at(line.leave_t);
    const Mask hits = (line.enter_t < line.leave_t) & (step_t * mm_per_t < 1e30f) & (lane_index() < count);
    const Float weight = weights_at(arguments.adjoint, offset, count);
    GradientSums sum_up(arguments, view, weight);
    Float integral = splat(0.0f);
    for (Int step = hits ? step_at(line.enter_t) : last + 1; any(step <= last); step += 1) {
      const Float from = max(to_float(step) * step_t, splat(view.source_t));
      const Float to = min(to_float(step + 1) * step_t, splat(view.detector_t));
      const Mask counts = step <= last;
      const Float t = counts ? 0.5f * (from + to) : splat(0.0f);
      const Float length =
          counts ? max(to - from, splat(0.0f)) * mm_per_t * grid.value_per_count : splat(0.0f);
      const Triple straight = advanced(line.point, line.direction, t);
      const FieldCell cell(fields, nodes, straight);
      Triple point = cell.displaced(fields, straight);
      if (arguments.is_siddon) {
        point = by_axis([&](int axis) {
          return to_float(round_down(clamp(point[axis], splat(-2.0f), splat(2.0f * kMaxSide)) + 0.5f));
        });
      }
      if (arguments.adjoint.voxel_totals) {
        volume.visit(point, [&](int z, int y, int x, const Triple& share, Int voxel, Mask exists) {
          add_to(arguments.adjoint.voxel_totals, voxel, weight * length * corner_weight(share, z, y, x),
                 exists);
        });
      }
      if (!reads) continue;
      const Cube cube = volume.values.voxels ? cube_at(volume, point) : cube_at(grid, point);
      integral = counts ? fma(cube.value(), length, integral) : integral;
      if (!derives) continue;
      const Triple slopes = cube.slopes();
      sum_up.add(cell, t, by_axis([&](int axis) {
                   return counts & (point[axis] >= 0.0f) ? slopes[axis] * length : splat(0.0f);
                 }));
    }
    if (arguments.integral) store(arguments.integral + offset, integral, count);
    write_derivatives<false>(arguments, image, row, column, count, line, sum_up.finish(integral));
  });
}

}  // namespace drrsim::DRRSIM_TARGET
