// Rays cut at every face of every cell, with each piece solved exactly. A bent ray is short chords.
//
// That is slower than the marchers. But it takes any values, runs backwards exactly, and gives the
// derivatives of the true integral, which samples reach only on average, since the gradient jumps at each
// face.
#pragma once

#include "values.h"

namespace drrsim::DRRSIM_TARGET {

// A chord's length in voxels. A bent ray's are 1, or less on a grid that needs several taps.
constexpr float kStraightChord = 16, kMostChordsPerVoxel = 4;
constexpr float kMostTracedChords = 1 << 20;
constexpr int kMostPieces = 64;

// Gives `body` the middle and the length of each piece, as shares of the chord. Faces lie at whole numbers.
template <class Body>
DRRSIM_INLINE void for_each_piece(const Triple& from, const Triple& span, Mask active, Body body) {
  const Triple apart = by_axis([&](int axis) { return abs(reciprocal(span[axis])); });
  Triple face = by_axis([&](int axis) {
    const Float place = clamp(from[axis], splat(-1e6f), splat(1e6f)),
                share = place - to_float(round_down(place));
    return abs(span[axis]) < 1e-12f ? splat(2.0f) : (span[axis] > 0.0f ? 1.0f - share : share) * apart[axis];
  });
  Float start = active ? splat(0.0f) : splat(1.0f);
  for (int piece = 1; any(start < 1.0f); ++piece) {
    const Float next = min(min(face[kX], min(face[kY], face[kZ])), splat(1.0f));
    const Float end = piece < kMostPieces ? max(next, start) : splat(1.0f);
    body(0.5f * (start + end), end - start);
    face = by_axis([&](int axis) { return face[axis] <= end ? face[axis] + apart[axis] : face[axis]; });
    start = end;
  }
}

// A chord's integral, and its gradient's shared between its two ends.
struct ChordSums {
  Float integral;
  Triple gradient, at_end;
};

// `scale` is its length times the values' unit. Within a cell all is a cubic, which Gauss's rule solves.
DRRSIM_INLINE ChordSums trace_chord(const VoxelArguments& arguments, const Triple& from, const Triple& span,
                                    Float scale, Float weight) {
  const ValueGrid volume{arguments.grid, arguments.values};
  const bool reads = arguments.grid.voxels || arguments.grid.texture || volume.values.voxels;
  const bool derives = arguments.derivatives.images || arguments.adjoint.node_totals,
             is_siddon = arguments.is_siddon;
  const Triple start = by_axis([&](int axis) { return from[axis] + (is_siddon ? 0.5f : 0.0f); });
  ChordSums sums{};
  for_each_piece(start, span, scale > 0.0f, [&](Float middle, Float length) {
    Triple point = advanced(start, span, middle);
    if (is_siddon)
      point = by_axis([&](int axis) {
        return to_float(round_down(clamp(point[axis], splat(-2.0f), splat(2.0f * kMaxSide))));
      });
    // Before the grid all is level, though the first cell is read.
    const Triple varies = by_axis(
        [&](int axis) { return point[axis] >= (is_siddon ? kHuge : 0.0f) ? splat(1.0f) : splat(0.0f); });
    const Triple along = by_axis([&](int axis) { return span[axis] * varies[axis]; });
    const Float half = 0.5f * length * scale, reach = 0.28867513f * length;
    if (arguments.adjoint.voxel_totals) {
      volume.visit(point, [&](int z, int y, int x, const Triple& share, Int voxel, Mask exists) {
        const Float both = corner_weight(advanced(share, along, -reach), z, y, x) +
                           corner_weight(advanced(share, along, reach), z, y, x);
        add_to(arguments.adjoint.voxel_totals, voxel, weight * half * both, exists);
      });
    }
    if (!reads) return;
    Cube cube = volume.values.voxels ? cube_at(volume, point) : cube_at(arguments.grid, point);
    const Triple share = cube.share;
    DRRSIM_UNROLL
    for (int side = 0; side < 2; ++side) {
      cube.share = advanced(share, along, side ? reach : -reach);
      sums.integral = half > 0.0f ? fma(cube.value(), half, sums.integral) : sums.integral;
      if (!derives) continue;
      const Triple slopes = cube.slopes();
      const Triple own =
          by_axis([&](int axis) { return half > 0.0f ? slopes[axis] * varies[axis] : splat(0.0f); });
      sums.gradient = advanced(sums.gradient, own, half);
      sums.at_end = advanced(sums.at_end, own, half * (side ? middle + reach : middle - reach));
    }
  });
  return sums;
}

template <int tile_px>
DRRSIM_INLINE void trace_tile(const VoxelArguments& arguments, int index) {
  const Grid& grid = arguments.grid;
  const Fields& fields = arguments.fields;
  const bool derives = arguments.derivatives.images || arguments.adjoint.node_totals;
  for_each_run_of_tile<tile_px>(arguments.panel, index, [&](int image, int row, int column, int count) {
    const View& view = arguments.views[image];
    const int64 offset = pixel_offset(arguments.panel, image, row, column);
    const Line line = line_of(arguments.panel, view, splat(row), column + lane_index());
    const float chord =
        fields.count ? 1 / clamp(float(view.taps), 1.0f, kMostChordsPerVoxel) : kStraightChord;
    const Float step_t =
        chord / max(abs(line.direction[kX]), max(abs(line.direction[kY]), abs(line.direction[kZ])));
    const Float scale_per_t = length_mm(grid, line.direction.parts) * grid.value_per_count;
    // Knots count from t = 0, so that they stay where they are when the field's reach changes.
    const auto knot_at = [&](Float t) {
      return round_down(clamp(t / step_t, splat(-kMostTracedChords), splat(kMostTracedChords)));
    };
    const Mask hits = (line.enter_t < line.leave_t) & (step_t * scale_per_t < 1e30f) & (lane_index() < count);
    const Int first = hits ? knot_at(line.enter_t) : splat(0),
              last = hits ? knot_at(line.leave_t) + 1 : splat(0);
    const Float weight = weights_at(arguments.adjoint, offset, count);
    GradientSums sum_up(arguments, view, weight);
    Float integral = splat(0.0f), from_t = splat(0.0f);
    Triple from{}, at_start{};
    // A knot's gradient is complete once the chord after it has been traced, so this goes one further.
    for (int taken = 0; any(first + taken <= last + 1); ++taken) {
      const Float t = hits ? clamp(to_float(min(first + taken, last)) * step_t, splat(view.source_t),
                                   splat(view.detector_t))
                           : splat(0.0f);
      Triple to = advanced(line.point, line.direction, t);
      if (fields.count) to = displaced(fields, nodes_of(fields, view.field), to);
      if (taken) {
        const ChordSums sums =
            trace_chord(arguments, from, to - from, hits ? (t - from_t) * scale_per_t : splat(0.0f), weight);
        integral += sums.integral;
        if (derives) sum_up.add(line, from_t, advanced(at_start, sums.gradient - sums.at_end, splat(1.0f)));
        at_start = sums.at_end;
      }
      from = to, from_t = t;
    }
    if (arguments.integral) store(arguments.integral + offset, integral, count);
    write_derivatives<false>(arguments, image, row, column, count, line, sum_up.finish(integral));
  });
}

}  // namespace drrsim::DRRSIM_TARGET
