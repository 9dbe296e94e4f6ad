// Ray casting on a GPU. A block covers 8×8 pixels; a warp holds 8×4 of them, all on the same slabs.
#pragma once

#include "../march.h"
#include "block_shapes.h"
#include "texture_sampler.cuh"

namespace drrsim::cuda {

constexpr int kTileRays = kProjectTilePx * kProjectTilePx;

// Sums every kRayParts-th slab of a ray.
template <Rule rule, class Sampler>
DRRSIM_INLINE Sums march_part(const Ray& ray, const Sampler& sampler, int taps, int part) {
  Sums sums{0.0f, 0.0f};
  const bool trimmed = ends_inside(ray);
  const int first_slab = ray.first_plane / kSlabPlanes / kRayParts * kRayParts + part;
  for (int start = first_slab * kSlabPlanes; start <= ray.last_plane; start += kRayParts * kSlabPlanes) {
    const int first = max(start, ray.first_plane), last = min(start + kSlabPlanes - 1, ray.last_plane);
    for (int tap = 0; tap < taps; ++tap) {
      if (trimmed) {
        march<rule, true>(ray, sampler, tent_tap(taps, tap), first, last, sums);
      } else {
        march<rule, false>(ray, sampler, tent_tap(taps, tap), first, last, sums);
      }
    }
  }
  return sums;
}

template <Rule rule, template <int> class Sampler>
DRRSIM_INLINE Sums march_on_axis(const Grid& grid, const Ray& ray, int taps, int part) {
  if (ray.axis == kX) return march_part<rule>(ray, Sampler<kX>{grid}, taps, part);
  if (ray.axis == kY) return march_part<rule>(ray, Sampler<kY>{grid}, taps, part);
  if (ray.axis == kZ) return march_part<rule>(ray, Sampler<kZ>{grid}, taps, part);
  return {0.0f, 0.0f};
}

template <Rule rule>
DRRSIM_INLINE void project_tile(const ProjectArguments& arguments, int index) {
  __shared__ Sums parts[kRayParts][kTileRays];
  const Grid& grid = arguments.grid;
  const Panel& panel = arguments.panel;
  const Tile tile = tile_at(panel, kProjectTilePx, kProjectTilePx, index);
  const View& view = arguments.views[tile.image];
  const int part = threadIdx.x / kTileRays, slot = threadIdx.x % kTileRays;
  const int row = tile.top + slot / kProjectTilePx, column = tile.left + slot % kProjectTilePx;

  float integral = 0.0f;
  Sums sums{0.0f, 0.0f};
  // The whole block takes the same branch, so the barrier inside it is safe.
  if (may_meet_grid(view, tile.top, tile.left, tile.rows, tile.columns)) {
    const Ray ray = make_ray(grid, panel, view, row, column);
    const int taps = tap_count<rule>(view);
    parts[part][slot] = grid.texture ? march_on_axis<rule, TextureSampler>(grid, ray, taps, part)
                                     : march_on_axis<rule, LoadSampler>(grid, ray, taps, part);
    __syncthreads();
    if (part > 0) return;
    for (const auto& other : parts)
      sums = {sums.integral + other[slot].integral, max(sums.peak, other[slot].peak)};
    integral = integral_of(grid, ray, sums);
  }
  if (part > 0 || row >= panel.rows || column >= panel.columns) return;
  const int64 offset = pixel_offset(panel, tile.image, row, column);
  arguments.integral[offset] = integral;
  if constexpr (rule == Rule::target) {
    store(arguments.label + offset, label_of(arguments, integral, sums.peak, row, column));
  }
}

}  // namespace drrsim::cuda
