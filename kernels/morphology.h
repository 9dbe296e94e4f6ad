// Opening and closing of labels, which count as empty beyond the image. One team handles one tile.
#pragma once

#include "lanes.h"

namespace drrsim::DRRSIM_TARGET {

template <int tile_px>
struct MorphologyScratch {
  static constexpr int kSide = tile_px + 4 * (kMaxElementPx / 2);
  // The last run of a row reads and writes past the pixels that matter.
  static constexpr int kPitch = kSide + kByteLanes - 1;
  uint8 before[kSide][kPitch];
  uint8 after[kSide][kPitch];
  uint32 has_target;
};

// Shrinks a rectangle of labels by the element's reach on each side. Dilation uses the reflected element, or
// an even-sized one would move every label by a pixel.
template <bool erodes, int side, int pitch>
DRRSIM_INLINE void sweep_element(const MorphologyArguments& element, const uint8 (&source)[side][pitch],
                                 uint8 (&result)[side][pitch], int rows, int columns) {
  constexpr int sign = erodes ? 1 : -1;
  const int reach = element.size / 2;
  for_each_run<kByteLanes>(rows, columns, [&](int row, int column) {
    Bytes labels = load_bytes(&source[row + reach][column + reach]);
    for (int line = 0; line < element.size; ++line) {
      const uint8* center = &source[row + reach + sign * (line - reach)][column + reach];
      for (int place = element.first[line]; place <= element.last[line]; ++place) {
        const Bytes other = load_bytes(center + sign * (place - reach));
        labels = erodes ? Bytes(labels & other) : Bytes(labels | other);
      }
    }
    store_bytes(&result[row][column], labels);
  });
}

template <int tile_px>
DRRSIM_INLINE void morph_tile(const MorphologyArguments& arguments, int index,
                              MorphologyScratch<tile_px>& scratch) {
  const Panel& panel = arguments.panel;
  const Tile tile = tile_at(panel, tile_px, tile_px, index);
  const int reach = arguments.size / 2, halo = 2 * reach;
  const uint8* source = arguments.source + pixel_offset(panel, tile.image, 0, 0);

  for_each_run<1>(1, 1, [&](int, int) { scratch.has_target = 0; });
  for_each_run(tile.rows + 2 * halo, tile.columns + 2 * halo, [&](int row, int column) {
    const int source_row = tile.top - halo + row, source_column = tile.left - halo + column;
    Int labels = splat(0);
    if (source_row >= 0 && source_row < panel.rows && source_column < panel.columns) {
      const uint8* line = source + source_row * panel.columns;
      if (source_column >= 0) {
        labels = load(line + source_column, panel.columns - source_column);
      } else {
        const Int columns = source_column + lane_index();
        const Int inside = clamp(columns, splat(0), splat(panel.columns - 1));
        labels = columns == inside ? gather(line, inside) : splat(0);
      }
    }
    store(&scratch.before[row][column], labels);
    tally(&scratch.has_target, splat(0), labels != 0);
  });

  if (scratch.has_target && arguments.opens) {
    sweep_element<true>(arguments, scratch.before, scratch.after, tile.rows + halo, tile.columns + halo);
    sweep_element<false>(arguments, scratch.after, scratch.before, tile.rows, tile.columns);
  } else if (scratch.has_target) {
    sweep_element<false>(arguments, scratch.before, scratch.after, tile.rows + halo, tile.columns + halo);
    sweep_element<true>(arguments, scratch.after, scratch.before, tile.rows, tile.columns);
  }

  for_each_run(tile.rows, tile.columns, [&](int row, int column) {
    const Mask inside = run_in_field(panel, tile.top + row, tile.left + column);
    store(arguments.result + pixel_offset(panel, tile.image, tile.top + row, tile.left + column),
          inside ? load(&scratch.before[row][column]) : splat(0), tile.columns - column);
  });
}

}  // namespace drrsim::DRRSIM_TARGET
