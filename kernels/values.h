// Straight rays through a caller's own values, which may be any floats, and the exact adjoint of that.
#pragma once

#include "derivatives.h"

namespace drrsim::DRRSIM_TARGET {

struct ValueSampler {
  static constexpr bool kFilters = false;
  const ValueGrid& volume;
  int axis;

  // Gives `body` each corner's sides, its offset and whether it exists, with the point's place in the cell.
  template <class Body>
  DRRSIM_INLINE void visit(int plane, Float& a, Float& b, Body body) const {
    const auto on_a = volume.sides(a_axis(axis), a), on_b = volume.sides(b_axis(axis), b);
    a = on_a.share, b = on_b.share;
    DRRSIM_UNROLL
    for (int corner = 0; corner < 4; ++corner) {
      const int in_a = corner / 2, in_b = corner % 2;
      body(in_a, in_b, volume.plane_offset(axis, plane) + on_a.offsets[in_a] + on_b.offsets[in_b],
           on_a.exist[in_a] & on_b.exist[in_b]);
    }
  }

  DRRSIM_INLINE Cell cell(int plane, Float a, Float b) const {
    Float corners[2][2];
    visit(plane, a, b, [&](int in_a, int in_b, Int offset, Mask exists) {
      corners[in_a][in_b] = exists ? gather(volume.values.voxels, offset) : splat(0.0f);
    });
    return make_cell(corners, 0, a, b);
  }
};

// The planes that a thread's rays along one axis cross.
struct PlaneRange {
  int first, last;
  bool is_trimmed;
};

DRRSIM_INLINE PlaneRange planes_of(const Ray& ray, Mask active) {
  const int first = least_of_lanes(ray.first_plane, active), last = -least_of_lanes(-ray.last_plane, active);
  return {first, last, any(active & ends_inside(ray, splat(first), splat(last)))};
}

template <class Body>
DRRSIM_INLINE void for_each_axis_of(const Ray& ray, Body body) {
  DRRSIM_KEEP_LOOP
  for (int axis = 0; axis < 3; ++axis) {
    if (any(ray.axis == axis)) body(axis, ray.axis == axis, planes_of(ray, ray.axis == axis));
  }
}

DRRSIM_INLINE int taps_of(const View& view, int is_siddon) {
  return is_siddon ? 1 : tap_count<Rule::trilinear>(view);
}

struct NoClasses {
  DRRSIM_INLINE void add(Int, Float, Mask) {}
};

// A run of pixels on its way through the values.
struct ValueRun {
  Ray ray;
  Sums sums;
  Slopes slopes;

  // Takes the rays that follow `axis` through their planes in the slab at `start`.
  DRRSIM_INLINE void cross(const VoxelArguments& arguments, const View& view, int axis, PlaneRange planes,
                           int start) {
    const int first = max(start, planes.first), last = min(start + kSlabPlanes - 1, planes.last);
    const ValueGrid volume{arguments.grid, arguments.values};
    const ValueSampler sampler{volume, axis};
    const ClassMarch<NoClasses> none{nullptr, Mask{}, splat(0.0f)};
    const int taps = taps_of(view, arguments.is_siddon);
    Sums more = sums;
    Slopes more_slopes = slopes;
    for (int index = 0; index < taps; ++index) {
      const Tap tap = tent_tap(taps, index);
      if (arguments.is_siddon) {
        march<Rule::siddon, true>(ray, sampler, tap, first, last, more, none);
      } else if (arguments.derivatives.images) {
        march<Rule::slopes, true>(ray, sampler, tap, first, last, more, none, &more_slopes);
      } else if (planes.is_trimmed) {
        march<Rule::trilinear, true>(ray, sampler, tap, first, last, more, none);
      } else {
        march<Rule::trilinear, false>(ray, sampler, tap, first, last, more, none);
      }
    }
    sums.integral = ray.axis == axis ? more.integral : sums.integral;
    slopes.take(more_slopes, ray.axis == axis);
  }

  DRRSIM_INLINE void write(const VoxelArguments& arguments, int image, int row, int column, int count) const {
    const View& view = arguments.views[image];
    const Float integral = ray.axis == kMissed ? splat(0.0f) : sums.integral * ray.mm_per_plane;
    store(arguments.integral + pixel_offset(arguments.panel, image, row, column), integral, count);
    if (!arguments.derivatives.images) return;
    const Line line = line_of(arguments.panel, view, splat(row), column + lane_index());
    const ValueGrid volume{arguments.grid, arguments.values};
    write_derivatives<false>(arguments, image, row, column, count, line,
                             straight_moments(arguments.grid, volume, view, line, ray, integral, slopes));
  }
};

// Gives `body` each run of a tile's pixels, by its row, its first column and its length.
template <int tile_px, class Body>
DRRSIM_INLINE void for_each_run_of_tile(const Panel& panel, int index, Body body) {
  const Tile tile = tile_at(panel, tile_px, tile_px, index);
  for_each_run(tile.rows, tile.columns, [&](int row, int column) {
    body(tile.image, tile.top + row, tile.left + column, tile.columns - column);
  });
}

// One tap of a ray, run backwards: it finds where `march` reads on a plane, and with which weights.
class Spreader {
 public:
  // `weight` is the pixel's.
  DRRSIM_INLINE Spreader(const Ray& ray, Tap tap, Float weight, bool is_siddon, bool is_trimmed)
      : ray_(ray),
        tap_(tap),
        paths_(ray),
        amount_(weight * ray.mm_per_plane * tap.weight),
        a_at_zero_(fma(splat(tap.offset), ray.a_slope, ray.a_at_zero)),
        b_at_zero_(fma(splat(tap.offset), ray.b_slope, ray.b_at_zero)),
        is_siddon_(is_siddon),
        is_trimmed_(is_trimmed) {}

  struct Sample {
    Float a, b, share;
  };

  DRRSIM_INLINE Sample sample(int plane) const {
    Float depth = splat(float(plane)), share = splat(1.0f);
    if (is_trimmed_)
      share = is_siddon_ ? trimmed_share<true>(ray_, tap_, depth) : trimmed_share<false>(ray_, tap_, depth);
    return {fma(depth, ray_.a_slope, a_at_zero_), fma(depth, ray_.b_slope, b_at_zero_), share};
  }

  // By side in a, then in b. The sample's a and b must have been moved to its place in the cell.
  DRRSIM_INLINE void amounts(const Sample& placed, Float (&corners)[4]) const {
    const HighShares high = is_siddon_ ? paths_.shares<true>(placed.a, placed.b, placed.share)
                                       : HighShares{placed.a, placed.b, placed.a * placed.b};
    const Float all = amount_ * placed.share, on_a = all * high.a, on_b = all * high.b;
    corners[3] = all * high.both, corners[2] = on_a - corners[3], corners[1] = on_b - corners[3];
    corners[0] = all - on_a - corners[1];
  }

 private:
  const Ray& ray_;
  const Tap tap_;
  const SiddonPaths paths_;
  const Float amount_, a_at_zero_, b_at_zero_;
  const bool is_siddon_, is_trimmed_;
};

template <int tile_px>
DRRSIM_INLINE void backproject_tile(const VoxelArguments& arguments, int index) {
  const ValueGrid volume{arguments.grid, arguments.values};
  for_each_run_of_tile<tile_px>(arguments.panel, index, [&](int image, int row, int column, int count) {
    const View& view = arguments.views[image];
    const Ray ray = make_ray(arguments.grid, arguments.panel, view, splat(row), column + lane_index());
    const Float weight =
        weights_at(arguments.adjoint, pixel_offset(arguments.panel, image, row, column), count);
    const int taps = taps_of(view, arguments.is_siddon);
    for_each_axis_of(ray, [&](int axis, Mask active, PlaneRange planes) {
      for (int tap = 0; tap < taps; ++tap) {
        const Spreader spreader(ray, tent_tap(taps, tap), weight, arguments.is_siddon, planes.is_trimmed);
        for (int plane = planes.first; plane <= planes.last; ++plane) {
          Spreader::Sample sample = spreader.sample(plane);
          Float amounts[4];
          ValueSampler{volume, axis}.visit(
              plane, sample.a, sample.b, [&](int in_a, int in_b, Int offset, Mask exists) {
                if (in_a + in_b == 0) spreader.amounts(sample, amounts);
                add_to(arguments.adjoint.voxel_totals, offset, amounts[2 * in_a + in_b], active & exists);
              });
        }
      }
    });
  });
}

}  // namespace drrsim::DRRSIM_TARGET
