// How many tiles, and so CPU tasks or CUDA blocks, an image makes.
#pragma once

#include "arguments.h"

#if defined(__CUDACC__)
#define DRRSIM_ANYWHERE __host__ __device__
#else
#define DRRSIM_ANYWHERE
#endif

namespace drrsim {

// Static, so that the linker shares no copy between instruction sets.
DRRSIM_ANYWHERE static inline int tiles_per_image(const Panel& panel, int rows, int columns) {
  return ((panel.rows + rows - 1) / rows) * ((panel.columns + columns - 1) / columns);
}

}  // namespace drrsim
