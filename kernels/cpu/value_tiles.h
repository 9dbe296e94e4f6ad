// Rays through a caller's values on a CPU. All of a tile's cross one slab before any goes on, as in slabs.h.
#pragma once

#include "../values.h"

namespace drrsim::DRRSIM_TARGET {

// Wide, since a caller's rows of voxels usually run along the image's rows.
constexpr int kValueTileRows = 16, kValueTileColumns = 128;

struct ValueScratch {
  ValueRun runs[kValueTileRows * kValueTileColumns / kLanes];
  PlaneRange planes[kValueTileRows * kValueTileColumns / kLanes];
};

inline int value_tiles(const Panel& panel) {
  return tiles_per_image(panel, kValueTileRows, kValueTileColumns);
}

inline void values_tile(const VoxelArguments& arguments, int index, ValueScratch& scratch) {
  const Tile tile = tile_at(arguments.panel, kValueTileRows, kValueTileColumns, index);
  const View& view = arguments.views[tile.image];
  int count = 0;
  for_each_run(tile.rows, tile.columns, [&](int row, int column) {
    scratch.runs[count++] = ValueRun{make_ray(arguments.grid, arguments.panel, view, splat(tile.top + row),
                                              tile.left + column + lane_index()),
                                     {},
                                     {}};
  });
  DRRSIM_KEEP_LOOP
  for (int axis = 0; axis < 3; ++axis) {
    int first = arguments.grid.last_plane[axis], last = arguments.grid.first_plane[axis] - 1;
    for (int run = 0; run < count; ++run) {
      const Ray& ray = scratch.runs[run].ray;
      const PlaneRange& planes = scratch.planes[run] =
          any(ray.axis == axis) ? planes_of(ray, ray.axis == axis) : PlaneRange{1 << 30, -(1 << 30), false};
      first = min(first, planes.first), last = max(last, planes.last);
    }
    for (int start = start_of_run(first, kSlabPlanes); start <= last; start += kSlabPlanes) {
      for (int run = 0; run < count; ++run) {
        const PlaneRange& planes = scratch.planes[run];
        if (planes.first < start + kSlabPlanes && planes.last >= start)
          scratch.runs[run].cross(arguments, view, axis, planes, start);
      }
    }
  }
  const ValueRun* run = scratch.runs;
  for_each_run(tile.rows, tile.columns, [&](int row, int column) {
    run++->write(arguments, tile.image, tile.top + row, tile.left + column, tile.columns - column);
  });
}

}  // namespace drrsim::DRRSIM_TARGET
