// Samples a resident 16-bit texture: one fetch in place of four loads.
#pragma once

#include "../sampler.h"

namespace drrsim::cuda {

template <int axis>
struct TextureSampler {
  static constexpr bool kFilters = true;
  const Grid& grid;

  DRRSIM_INLINE float fetch(int plane, float a, float b) const {
    const float x = axis == kX ? plane : a, y = axis == kX ? a : axis == kY ? plane : b;
    const float z = axis == kZ ? plane : b;
    return fetch_counts(grid.texture, x, y, z);
  }

  // At voxel centres the filter's 8-bit weights are exact.
  DRRSIM_INLINE Cell cell(int plane, float a, float b) const {
    const float low_a = floorf(a), low_b = floorf(b);
    const float corners[2][2] = {
        {fetch(plane, low_a, low_b), fetch(plane, low_a, low_b + 1.0f)},
        {fetch(plane, low_a + 1.0f, low_b), fetch(plane, low_a + 1.0f, low_b + 1.0f)}};
    return make_cell(corners, 0, a - low_a, b - low_b);
  }
};

template <int axis>
DRRSIM_INLINE float bilinear(const TextureSampler<axis>& sampler, int plane, float a, float b) {
  return sampler.fetch(plane, a, b);
}

}  // namespace drrsim::cuda
