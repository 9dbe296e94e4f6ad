// Line integrals. Both methods step from voxel plane to voxel plane and read four voxels on each.
#pragma once

#include "classes.h"

namespace drrsim::DRRSIM_TARGET {

// Rays are summed in slabs of this many planes, counted from plane 0. A ray's rounding thus never depends
// on which other rays, or how many, are cast with it.
constexpr int kSlabPlanes = 16;
static_assert(kBatchedPlanes == 1 || kBatchedPlanes == kSlabPlanes);

// The start of a plane's run of `planes`, which is a power of two. Planes may be negative.
DRRSIM_INLINE int start_of_run(int plane, int planes) { return plane & -planes; }

// The target is integrated as `trilinear` is, and its peak along the ray is kept too. So is each of
// the classes, which share one grid. `slopes` is `trilinear` with the sums that its derivatives need.
enum class Rule { trilinear, siddon, target, classes, slopes };

// The interpolated volume is a sum over planes of (a tent in depth) × (the plane, interpolated). Each term
// is integrated by Gauss's rule for the tent, or beyond four taps by the midpoint rule. One tap is Joseph's
// method.
struct Tap {
  float offset, weight;
  float before, after;  // The weight of the taps on either side.
};

// One of the first half of the taps; the rest mirror them.
DRRSIM_INLINE Tap lower_tap(int taps, int index) {
  if (taps == 1) return {0.0f, 1.0f, 0.0f, 0.0f};
  if (taps == 2) return {-0.40824829f, 0.5f, 0.0f, 0.5f};
  if (taps == 3 && index == 0) return {-0.63245553f, 5.0f / 24, 0.0f, 19.0f / 24};
  if (taps == 3) return {0.0f, 14.0f / 24, 5.0f / 24, 5.0f / 24};
  if (taps == 4 && index == 0) return {-0.75092514f, 0.0988663f, 0.0f, 0.9011337f};
  if (taps == 4) return {-0.26222984f, 0.4011337f, 0.0988663f, 0.5f};
  const float step = 2.0f / taps, from = index * step, to = from + step;
  return {0.5f * (from + to) - 1.0f, 0.5f * (from + to) * step, 0.5f * from * from, 1.0f - 0.5f * to * to};
}

DRRSIM_INLINE Tap tent_tap(int taps, int index) {
  const int mirrored = taps - 1 - index;
  const Tap tap = lower_tap(taps, min(index, mirrored));
  return index <= mirrored ? tap : Tap{-tap.offset, tap.weight, tap.after, tap.before};
}

// The area of the unit tent left of `offset`.
DRRSIM_INLINE Float tent_area(Float offset) {
  offset = clamp(offset, splat(-1.0f), splat(1.0f));
  return 0.5f + offset * (1.0f - 0.5f * abs(offset));
}

template <Rule rule>
DRRSIM_INLINE int tap_count(const View& view) {
  // A peak must be a value on the ray itself, which only the central tap gives.
  if (rule == Rule::classes) return view.taps > 1 ? 3 : 1;
  return rule == Rule::trilinear || rule == Rule::slopes ? clamp(view.taps, 1, kMaxTaps) : 1;
}

// The shares of a sample that fall on a cell's high side in a, on that in b, and on both.
struct HighShares {
  Float a, b, both;
};

// Siddon's exact paths in one layer of constant voxels. No slope exceeds 1, so the ray stays in its cell and
// crosses each of the cell's two inner faces once at most.
struct SiddonPaths {
  Float per_a, per_b;  // 1 / (the distance travelled).
  Mask slopes_agree;

  DRRSIM_INLINE explicit SiddonPaths(const Ray& ray)
      : per_a(1.0f / max(abs(ray.a_slope), splat(1e-12f))),
        per_b(1.0f / max(abs(ray.b_slope), splat(1e-12f))),
        slopes_agree(ray.a_slope * ray.b_slope >= 0.0f) {}

  // A trimmed ray crosses only `share` of the layer.
  template <bool trimmed>
  DRRSIM_INLINE HighShares shares(Float a_share, Float b_share, Float share) const {
    const Float stretch = trimmed ? 1.0f / max(share, splat(1e-12f)) : splat(1.0f);
    const Float a = saturate(fma(a_share - 0.5f, per_a * stretch, splat(0.5f)));
    const Float b = saturate(fma(b_share - 0.5f, per_b * stretch, splat(0.5f)));
    return {a, b, slopes_agree ? min(a, b) : max(a + b - 1.0f, splat(0.0f))};
  }
};

DRRSIM_INLINE Float mean_of(const Cell& cell, const HighShares& high) {
  const Float b_rise = cell.values[1] - cell.values[0], twist = cell.rises[1] - cell.rises[0];
  return fma(high.both, twist, fma(high.b, b_rise, fma(high.a, cell.rises[0], cell.values[0])));
}

// The share of a tap that lies between the ray's ends. It moves `depth`, the plane's, to where that is read.
template <bool is_siddon>
DRRSIM_INLINE Float trimmed_share(const Ray& ray, Tap tap, Float& depth) {
  Float share = splat(1.0f);
  if constexpr (is_siddon) {
    const Float from = max(ray.low_end, depth - 0.5f), to = min(ray.high_end, depth + 0.5f);
    share = max(to - from, splat(0.0f));
    depth = 0.5f * (from + to);
  } else {
    // The ends cut their share of the tent's area from the outermost taps first.
    const float per_weight = 1.0f / tap.weight;
    const auto cut = [&](Float beyond, Mask is_joint, float outer_weight) {
      // A joint divides a plane as the face of a slab does, or the two would not add up. A share can then
      // be negative: it takes back what the next segment counts beyond the ray's end.
      const Float area = is_joint ? beyond + 0.5f : tent_area(beyond);
      return saturate((area - outer_weight) * per_weight);
    };
    share -= cut(ray.low_end - depth, ray.low_is_joint, tap.before) +
             cut(depth - ray.high_end, ray.high_is_joint, tap.after);
    // Past the ends, rounding must not leave a trace: how far a ray is marched depends on its packet.
    const Mask is_reached = (depth + 1.0f > ray.low_end) & (depth - 1.0f < ray.high_end);
    share = is_reached ? share : splat(0.0f);
    depth = ray.low_is_joint ? depth : max(depth, ray.low_end - tap.offset);
    depth = ray.high_is_joint ? depth : min(depth, ray.high_end - tap.offset);
  }
  return share;
}

// The interpolated planes' slopes in a and in b, summed along a ray, and their sums times the depth.
struct Slopes {
  Float sums[2], moments[2];

  DRRSIM_INLINE void take(const Slopes& other, Mask lanes) {
    DRRSIM_UNROLL
    for (int side = 0; side < 2; ++side) {
      sums[side] = lanes ? other.sums[side] : sums[side];
      moments[side] = lanes ? other.moments[side] : moments[side];
    }
  }
};

// Adds one tap of the planes first … last, which lie in one slab. `trimmed` also honours the ray's ends;
// away from them it gives the same bits.
template <Rule rule, bool trimmed, class Sampler, class Sink>
DRRSIM_INLINE void march(const Ray& ray, const Sampler& sampler, Tap tap, int first, int last, Sums& sums,
                         const ClassMarch<Sink>& classes, [[maybe_unused]] Slopes* slopes = nullptr) {
  [[maybe_unused]] const SiddonPaths paths(ray);
  [[maybe_unused]] Slopes own{};
  const Float a_at_zero = fma(splat(tap.offset), ray.a_slope, ray.a_at_zero);
  const Float b_at_zero = fma(splat(tap.offset), ray.b_slope, ray.b_at_zero);
  Float sum = splat(0.0f), moment = sum, peak = sums.peak, plane_depth = splat(float(first));
  [[maybe_unused]] ClassSamples<trimmed> samples;
  [[maybe_unused]] const auto sum_classes = [&](int planes_after) {
    samples.sum(classes.active, [&](Int own, const Sums& part) {
      const Float places = fma(part.integral, splat(float(planes_after)), part.moment);
      const Float integral = fma(part.integral, ray.mm_per_plane, -places * classes.mm_taper);
      classes.sink->add(own, integral * tap.weight,
                        part.peak >= (tap.offset == 0 ? 0.5f * kFullWeight : 1e9f));
    });
  };
  // A GPU hides the latency of its fetches by having four in flight.
  [[maybe_unused]] constexpr int kUnroll =
      trimmed || rule == Rule::siddon || rule == Rule::slopes || !Sampler::kFilters ? 1 : 4;
  DRRSIM_UNROLL_MARCH
  for (int plane = first; plane <= last; ++plane, plane_depth += 1.0f) {
    Float depth = depth_of(sampler, plane, plane_depth), share = splat(1.0f);
    if constexpr (trimmed) share = trimmed_share<rule == Rule::siddon>(ray, tap, depth);
    const Float a = fma(depth, ray.a_slope, a_at_zero), b = fma(depth, ray.b_slope, b_at_zero);
    Float value = splat(0.0f);
    if constexpr (rule == Rule::classes) {
      samples.add(paired_cell(sampler, plane, a, b), share);
      if constexpr (kBatchedPlanes == 1) sum_classes(last - plane);
    } else if constexpr (rule == Rule::siddon) {
      const Cell cell = sampler.cell(plane, a, b);
      value = mean_of(cell, paths.shares<trimmed>(cell.a_share, cell.b_share, share));
    } else if constexpr (rule == Rule::slopes) {
      const Cell cell = sampler.cell(plane, a, b);
      const Float low = fma(cell.a_share, cell.rises[0], cell.values[0]);
      const Float rises[] = {lerp(cell.rises[0], cell.rises[1], cell.b_share),
                             fma(cell.a_share, cell.rises[1], cell.values[1]) - low};
      value = fma(cell.b_share, rises[1], low);
      DRRSIM_UNROLL
      for (int side = 0; side < 2; ++side) {
        // Before the grid, a sampler gives the first cell, which slopes up from the border.
        const Float more = own.sums[side] + (trimmed ? rises[side] * share : rises[side]);
        own.sums[side] = (side ? b : a) >= 0.0f ? more : own.sums[side];
        own.moments[side] += own.sums[side];
      }
    } else {
      value = bilinear(sampler, plane, a, b);
    }
    sum += trimmed ? value * share : value;
    moment += sum;
    if constexpr (rule == Rule::target) peak = max(trimmed ? (share >= 0.5f ? value : peak) : value, peak);
  }
  if constexpr (rule == Rule::classes && kBatchedPlanes > 1) sum_classes(0);
  if constexpr (rule == Rule::slopes) {
    DRRSIM_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Float by_depth = fma(own.sums[side], splat(float(last + 1) + tap.offset), -own.moments[side]);
      slopes->sums[side] = fma(own.sums[side], splat(tap.weight), slopes->sums[side]);
      slopes->moments[side] = fma(by_depth, splat(tap.weight), slopes->moments[side]);
    }
  }
  sums = {fma(sum, splat(tap.weight), sums.integral), peak, fma(moment, splat(tap.weight), sums.moment)};
}

DRRSIM_INLINE Float integral_of(const Grid& grid, const Ray& ray, const Sums& sums) {
  // Rounding can leave Siddon's sum a hair below zero.
  const Float integral = max(sums.integral * ray.mm_per_plane * grid.value_per_count, splat(0.0f));
  return ray.axis == kMissed ? splat(0.0f) : integral;
}

DRRSIM_INLINE Mask is_labelled(const ProjectArguments& arguments, Float thickness_mm, Mask reaches_half,
                               Int row, Int column) {
  const Mask is_target =
      arguments.label_threshold_mm < 0.0f ? reaches_half : thickness_mm >= arguments.label_threshold_mm;
  return is_target & (thickness_mm > 0.0f) & in_field(arguments.panel, row, column);
}

DRRSIM_INLINE Int label_of(const ProjectArguments& arguments, Float thickness_mm, Float peak, Int row,
                           Int column) {
  const Mask reaches_half = peak * arguments.grid.value_per_count >= 0.5f;
  return is_labelled(arguments, thickness_mm, reaches_half, row, column) ? splat(1) : splat(0);
}

}  // namespace drrsim::DRRSIM_TARGET
