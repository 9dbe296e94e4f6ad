// Ray casting on a GPU. A block covers 8×8 pixels; a warp holds 8×4 of them, all on the same slabs.
#pragma once

#include "../bend.h"
#include "../values.h"
#include "block_shapes.h"
#include "texture_sampler.cuh"

namespace drrsim::cuda {

constexpr int kTileRays = kProjectTilePx * kProjectTilePx;

// One pixel's outputs. It keeps the sums of the class that its ray is in, and writes them on leaving it.
struct ClassPixel {
  const ProjectArguments& arguments;
  int image, row, column;
  int slot;
  float integral;
  bool reaches_half;

  DRRSIM_INLINE void add(int met, float more, bool reaches) {
    if (met != slot) write(), slot = met, integral = 0.0f, reaches_half = false;
    integral += more, reaches_half |= reaches;
  }

  DRRSIM_INLINE void write() const {
    if (!slot) return;
    const int64 offset = class_offset(arguments, slot, image, row, column);
    float total = integral * arguments.classes[slot].value_per_weight;
    if (arguments.integral)
      arguments.integral[offset] = total = max(arguments.integral[offset] + total, 0.0f);
    if (arguments.label && is_labelled(arguments, total, reaches_half, row, column))
      arguments.label[offset] = 1;
  }
};

template <Rule rule>
constexpr int kParts = rule == Rule::classes ? 1 : kRayParts;

template <Rule rule, class Sampler>
DRRSIM_INLINE void march_taps(const Ray& ray, const Sampler& sampler, int taps, int first, int last,
                              Sums& sums, const ClassMarch<ClassPixel>& classes, Slopes* slopes = nullptr) {
  const bool trimmed = ends_inside(ray, first, last);
  for (int tap = 0; tap < taps; ++tap) {
    if (trimmed) {
      march<rule, true>(ray, sampler, tent_tap(taps, tap), first, last, sums, classes, slopes);
    } else {
      march<rule, false>(ray, sampler, tent_tap(taps, tap), first, last, sums, classes, slopes);
    }
  }
}

template <template <int> class Sampler, class Body>
DRRSIM_INLINE void on_axis(const Grid& grid, int axis, Body body) {
  if (axis == kX) body(Sampler<kX>{grid});
  if (axis == kY) body(Sampler<kY>{grid});
  if (axis == kZ) body(Sampler<kZ>{grid});
}

// Classes are never a texture, which would blend them.
template <Rule rule, class Body>
DRRSIM_INLINE void with_sampler(const Grid& grid, int axis, Body body) {
  if constexpr (rule != Rule::classes) {
    if (grid.texture) return on_axis<TextureSampler>(grid, axis, body);
  }
  on_axis<LoadSampler>(grid, axis, body);
}

// Sums every kParts-th slab of a ray.
template <Rule rule>
DRRSIM_INLINE Sums march_straight(const Grid& grid, const Ray& ray, int taps, int part,
                                  ClassPixel* pixel = nullptr, Slopes* slopes = nullptr) {
  Sums sums{};
  with_sampler<rule>(grid, ray.axis, [&](const auto& sampler) {
    const int first = start_of_run(ray.first_plane, kParts<rule> * kSlabPlanes) + part * kSlabPlanes;
    for (int start = first; start <= ray.last_plane; start += kParts<rule> * kSlabPlanes) {
      march_taps<rule>(ray, sampler, taps, max(start, ray.first_plane),
                       min(start + kSlabPlanes - 1, ray.last_plane), sums, {pixel, true, 0.0f}, slopes);
    }
  });
  return sums;
}

// Each knot follows from the last, so a part is one stretch of the ray. The sum is in counts × mm.
template <Rule rule>
DRRSIM_INLINE Sums march_bent(const ProjectArguments& arguments, const View& view, const Ray& ray, int part,
                              ClassPixel* pixel = nullptr) {
  Sums total{};
  if (ray.axis == kMissed) return total;
  const Bender bender(arguments, view, ray.axis);
  const auto joint = [&](int index) { return lerp(ray.entry, ray.exit, float(index) / kParts<rule>); };
  Path path = start_path(bender, ray, part == 0 ? ray.low_end : joint(part),
                         part == kParts<rule> - 1 ? ray.high_end : joint(part + 1));
  while (path.goes_on()) {
    Segment segment{};
    segment.axis = kMissed;
    const auto keep = [&](const Segment& found) { segment = found; };
    advance<rule>(bender, ray, path, first_probe(bender, ray, path), true, keep, keep);
    Sums sums{};
    with_sampler<rule>(arguments.grid, segment.axis, [&](const auto& sampler) {
      march_taps<rule>(segment, sampler, tap_count<rule>(view), segment.first_plane, segment.last_plane, sums,
                       {pixel, true, segment.mm_taper});
    });
    add_segment(segment, sums, total);
  }
  return total;
}

template <Rule rule, bool is_bent>
DRRSIM_INLINE void project_tile(const ProjectArguments& arguments, int index) {
  __shared__ struct {
    float integral, peak;
  } parts[kRayParts][kTileRays];
  const Grid& grid = arguments.grid;
  const Panel& panel = arguments.panel;
  const Tile tile = tile_at(panel, kProjectTilePx, kProjectTilePx, index);
  const View& view = arguments.views[tile.image];
  const int part = threadIdx.x / kTileRays, slot = threadIdx.x % kTileRays;
  const int row = tile.top + slot / kProjectTilePx, column = tile.left + slot % kProjectTilePx;

  float integral = 0.0f;
  Sums sums{};
  // The whole block takes the same branch, so the barrier inside it is safe.
  if (is_wanted(panel, view, rule == Rule::target, tile.top, tile.left, tile.rows, tile.columns)) {
    Ray ray = make_ray(grid, panel, view, row, column);
    if constexpr (is_bent) {
      sums = march_bent<rule>(arguments, view, ray, part);
      ray.mm_per_plane = 1.0f;
    } else {
      sums = march_straight<rule>(grid, ray, tap_count<rule>(view), part);
    }
    parts[part][slot] = {sums.integral, sums.peak};
    __syncthreads();
    if (part > 0) return;
    sums = {};
    for (const auto& other : parts) {
      sums.integral += other[slot].integral, sums.peak = max(sums.peak, other[slot].peak);
    }
    integral = integral_of(grid, ray, sums);
  }
  if (part > 0 || row >= panel.rows || column >= panel.columns) return;
  const int64 offset = pixel_offset(panel, tile.image, row, column);
  arguments.integral[offset] = integral;
  if constexpr (rule == Rule::target) {
    store(arguments.label + offset, label_of(arguments, integral, sums.peak, row, column));
  }
}

DRRSIM_INLINE void derivatives_tile(const ProjectArguments& arguments, int index) {
  __shared__ struct {
    float integral;
    Slopes slopes;
  } parts[kRayParts][kTileRays];
  const Grid& grid = arguments.grid;
  const Panel& panel = arguments.panel;
  const Tile tile = tile_at(panel, kProjectTilePx, kProjectTilePx, index);
  const View& view = arguments.views[tile.image];
  const int part = threadIdx.x / kTileRays, slot = threadIdx.x % kTileRays;
  const int row = tile.top + slot / kProjectTilePx, column = tile.left + slot % kProjectTilePx;
  const Ray ray = make_ray(grid, panel, view, row, column);
  Slopes slopes{};
  Sums sums = march_straight<Rule::slopes>(grid, ray, tap_count<Rule::slopes>(view), part, nullptr, &slopes);
  parts[part][slot] = {sums.integral, slopes};
  __syncthreads();
  if (part > 0 || row >= panel.rows || column >= panel.columns) return;
  sums = {}, slopes = {};
  for (const auto& other : parts) {
    sums.integral += other[slot].integral;
    DRRSIM_UNROLL
    for (int side = 0; side < 2; ++side)
      slopes.sums[side] += other[slot].slopes.sums[side],
          slopes.moments[side] += other[slot].slopes.moments[side];
  }
  const float integral = integral_of(grid, ray, sums);
  const Line line = line_of(panel, view, row, column);
  arguments.integral[pixel_offset(panel, tile.image, row, column)] = integral;
  write_derivatives<false>(arguments, tile.image, row, column, 1, line,
                           straight_moments(grid, grid, view, line, ray, integral, slopes));
}

DRRSIM_INLINE void values_tile(const VoxelArguments& arguments, int index) {
  for_each_run_of_tile<values_shape.tile_px>(
      arguments.panel, index, [&](int image, int row, int column, int count) {
        const View& view = arguments.views[image];
        ValueRun run{make_ray(arguments.grid, arguments.panel, view, row, column), {}, {}};
        for_each_axis_of(run.ray, [&](int axis, Mask, PlaneRange planes) {
          for (int start = start_of_run(planes.first, kSlabPlanes); start <= planes.last;
               start += kSlabPlanes)
            run.cross(arguments, view, axis, planes, start);
        });
        run.write(arguments, image, row, column, count);
      });
}

template <bool is_bent>
DRRSIM_INLINE void classes_tile(const ProjectArguments& arguments, int index) {
  const Panel& panel = arguments.panel;
  const Tile tile = tile_at(panel, kProjectTilePx, kProjectTilePx, index);
  const View& view = arguments.views[tile.image];
  const int row = tile.top + threadIdx.x / kProjectTilePx, column = tile.left + threadIdx.x % kProjectTilePx;
  if (row >= panel.rows || column >= panel.columns || !may_meet_grid(view, row, column, 1, 1)) return;
  const Ray ray = make_ray(arguments.grid, panel, view, row, column);
  ClassPixel pixel{arguments, tile.image, row, column, 0, 0.0f, false};
  if constexpr (is_bent) {
    march_bent<Rule::classes>(arguments, view, ray, 0, &pixel);
  } else {
    march_straight<Rule::classes>(arguments.grid, ray, tap_count<Rule::classes>(view), 0, &pixel);
  }
  pixel.write();
}

}  // namespace drrsim::cuda
