// Planes of constant z have no contiguous rows. For rays along z, the part of a slab that a tile needs is
// first transposed into a buffer that does, so that windows serve those rays too.
#pragma once

#include "window.h"

namespace drrsim::DRRSIM_TARGET {

constexpr int kStageVoxels = 512 << 10;

// Half-open ranges of x and y.
struct Box {
  int low_a = 1 << 30, high_a = 0, low_b = 1 << 30, high_b = 0;

  DRRSIM_INLINE void add(const Grid& grid, const Footprint& footprint, int rows) {
    const auto extend = [&](const Band& band, int size, int voxels, int& low, int& high) {
      const float start = band.at_zero + band.slope * (footprint.first_plane - 1);
      const float end = band.at_zero + band.slope * (footprint.last_plane + 1);
      const auto index = [&](float edge) { return int(clamp(edge, 0.0f, float(size))); };
      low = min(low, clamp(index(min(start, end) - 1), 0, max(size - voxels, 0)));
      high = max(high, min(index(max(start, end) + 1) + voxels, size));
    };
    extend(footprint.a, grid.size[kX], rows, low_a, high_a);
    extend(footprint.b, grid.size[kY], footprint.b.voxels, low_b, high_b);
  }
};

// Fills `buffer` with the box's `count` planes from `start`, unless they do not fit.
DRRSIM_INLINE bool stage(const Grid& grid, const Box& box, int start, int count, uint16* buffer,
                         Planes& planes) {
  constexpr int run = 2 * kLanes;
  const int last = clamp(start + count - 1, 0, planes.plane_limit);
  start = clamp(start, 0, planes.plane_limit), count = last - start + 1;
  const int row_stride = (box.high_b - box.low_b + run - 1) / run * run;
  // An odd number of cache lines, so that the planes fall in different cache sets.
  const int plane_stride = ((box.high_a - box.low_a) * row_stride + 31) / 32 * 32 | 32;
  if (int64(plane_stride) * kSlabPlanes + kTailVoxels > kStageVoxels) return false;
  for (int b = box.low_b; b < box.high_b; b += run) {
    int rows[run];
    for (int index = 0; index < run; ++index) rows[index] = min(b + index, box.high_b - 1) * grid.stride[kY];
    for (int a = box.low_a; a < box.high_a; ++a) {
      const uint16* source = grid.voxels + a * grid.stride[kX] + start;
      const uint16* later = source + min(3, box.high_a - 1 - a) * grid.stride[kX];
      for (const int row : rows)
        __builtin_prefetch(later + row), __builtin_prefetch(later + row + kSlabPlanes - 1);
      for (int plane = 0; plane < count; plane += 8) {
        Wide blocks[8];
        DRRSIM_UNROLL
        for (int index = 0; index < 8; ++index) {
          blocks[index] = load_rows<8>([&](int piece) { return source + plane + rows[8 * piece + index]; });
        }
        transpose(blocks);
        uint16* destination = buffer + plane * plane_stride + (a - box.low_a) * row_stride + (b - box.low_b);
        DRRSIM_UNROLL
        for (int index = 0; index < 8; ++index)
          store_lanes(destination + index * plane_stride, blocks[index], run);
      }
    }
  }
  planes.voxels = buffer;
  planes.origin = -(start * plane_stride + box.low_a * row_stride + box.low_b);
  planes.plane_stride = plane_stride;
  planes.row_stride = row_stride;
  return true;
}

}  // namespace drrsim::DRRSIM_TARGET
