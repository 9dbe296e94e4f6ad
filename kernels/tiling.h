// Host code: how many tiles, and so tasks or blocks, a batch makes.
#pragma once

#include <limits>
#include <stdexcept>

#include "arguments.h"

namespace drrsim {

// A side of 0 stands for the whole image.
inline int count_tiles(const Panel& panel, int rows, int columns) {
  const auto along = [](int size, int side) { return side ? (size + side - 1) / side : 1; };
  const int64 tiles = int64(panel.count) * along(panel.rows, rows) * along(panel.columns, columns);
  if (tiles > std::numeric_limits<int>::max()) throw std::length_error("too many pixels for one launch");
  return int(tiles);
}

}  // namespace drrsim
