// Symmetric filters, over images that are mirrored at their edges.
#pragma once

#include "lanes.h"

namespace drrsim::DRRSIM_TARGET {

// No kernel reads further than this beyond an image.
constexpr int kMaxHalo = kDiffusionRadius + kMistRadius;
static_assert(kSoftenRadius <= kMaxHalo);

// Whole runs, and room for the last one to read past the pixels that matter.
template <int columns>
constexpr int kRowPitch = (columns + 2 * kLanes - 2) / kLanes * kLanes;

// Mirrors an index about the image's edges (c b a | a b c), as SciPy's filters do.
template <class Index>
DRRSIM_INLINE Index reflect(Index index, int size) {
  // An image narrower than the halo mirrors more than once.
  for (int reach = 0; reach < kMaxHalo + kLanes; reach += size) {
    index = index < 0 ? ~index : index;
    index = index >= size ? 2 * size - 1 - index : index;
  }
  return index < 0 ? ~index : index;
}

// The run of pixels from column `start` of a line, mirrored at its ends, and the columns that they come from.
template <class Pixel>
DRRSIM_INLINE auto load_reflected(const Pixel* line, int size, int start, Int& columns) {
  const bool is_inside = start >= 0 && start + kLanes <= size;
  columns = is_inside ? start + lane_index() : reflect(start + lane_index(), size);
  return is_inside ? load(line + start) : gather(line, columns);
}

template <int count>
DRRSIM_INLINE Float blur(const float* center, int stride, const float (&weights)[count]) {
  // Two sums halve the chain of dependent additions.
  Float sums[] = {load(center) * weights[0], splat(0.0f)};
  DRRSIM_UNROLL
  for (int step = 1; step < count; ++step) {
    sums[step % 2] = fma(load(center - step * stride) + load(center + step * stride), splat(weights[step]),
                         sums[step % 2]);
  }
  return sums[0] + sums[1];
}

// A tile with its halo, and the first of a blur's two passes.
template <int tile_px, int radius>
struct BlurScratch {
  static constexpr int kSide = tile_px + 2 * radius;
  static constexpr int kPitch = kRowPitch<kSide>;
  float sharp[kSide][kPitch];
  float blurred_down[tile_px][kPitch];
};

DRRSIM_INLINE Int to_grey(Float value) { return truncate(clamp(value, splat(0.0f), splat(255.0f)) + 0.5f); }

}  // namespace drrsim::DRRSIM_TARGET
