// The lane types that all physics is written in: scalars in a CUDA thread, SIMD vectors on the CPU.
// Each compilation has its own namespace DRRSIM_TARGET, so the linker cannot mix instruction sets.
#pragma once

#include "tiling.h"

#ifdef DRRSIM_CUDA
#include "cuda/lanes.cuh"
#else
#include "cpu/lanes.h"
#include "cpu/nodes.h"
#endif

namespace drrsim::DRRSIM_TARGET {

// NaN gives `low`, so a clamped index is always safe.
template <class T>
DRRSIM_INLINE T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

DRRSIM_INLINE Float saturate(Float value) { return clamp(value, splat(0.0f), splat(1.0f)); }

DRRSIM_INLINE Int round_down(Float value) {
  const Int whole = truncate(value);
  return to_float(whole) > value ? whole - 1 : whole;
}

DRRSIM_INLINE Float lerp(Float from, Float to, Float share) { return fma(share, to - from, from); }

// A kernel's share of a batch: one rectangle of one image.
struct Tile {
  int image, top, left, rows, columns;
};

// Tiles are numbered row by row within an image, and image by image.
DRRSIM_INLINE Tile tile_at(const Panel& panel, int rows, int columns, int index) {
  const int across = (panel.columns + columns - 1) / columns,
            per_image = tiles_per_image(panel, rows, columns);
  const int top = index % per_image / across * rows, left = index % across * columns;
  return {index / per_image, top, left, min(rows, panel.rows - top), min(columns, panel.columns - left)};
}

DRRSIM_INLINE int64 pixel_offset(const Panel& panel, int image, int row, int column) {
  return (int64(image) * panel.rows + row) * panel.columns + column;
}

DRRSIM_INLINE Mask in_field(const Panel& panel, Int row, Int column) {
  const Float down = to_float(row) - panel.center_row, right = to_float(column) - panel.center_column;
  return fma(down, down, right * right) <= panel.field_radius_squared;
}

// The same for the run of pixels that starts at `column`.
DRRSIM_INLINE Mask run_in_field(const Panel& panel, int row, int column) {
  return in_field(panel, splat(row), column + lane_index());
}

}  // namespace drrsim::DRRSIM_TARGET
