// Marches the packets of one tile. All of them cross one slab of planes before any goes on, so the voxels
// that they share come from memory once.
#pragma once

#include "staging.h"

namespace drrsim::DRRSIM_TARGET {

constexpr int kTilePixels = 4096;
constexpr int kTilePackets = kTilePixels / kLanes;

struct ProjectScratch {
  Packet packets[kTilePackets];
  Footprint footprints[kTilePackets];
  int windows[kTilePackets];
  alignas(64) uint16 staged[kStageVoxels];
};

template <Rule rule, bool trimmed>
__attribute__((noinline)) void march_by_loads(const Grid& grid, Packet& packet, int axis, Tap tap, int first,
                                              int last) {
  if (axis == kX) march_packet<rule, trimmed>(packet, kX, LoadSampler<kX>{grid}, tap, first, last);
  if (axis == kY) march_packet<rule, trimmed>(packet, kY, LoadSampler<kY>{grid}, tap, first, last);
  if (axis == kZ) march_packet<rule, trimmed>(packet, kZ, LoadSampler<kZ>{grid}, tap, first, last);
}

// Takes packets whose footprints and windows are in the scratch.
template <Rule rule>
class SlabMarcher {
 public:
  DRRSIM_INLINE SlabMarcher(const Grid& grid, int axis, int taps, int count, ProjectScratch& scratch)
      : grid_(grid),
        axis_(axis),
        taps_(taps),
        count_(count),
        scratch_(scratch),
        planes_{grid.voxels,
                0,
                grid.stride[axis],
                grid.stride[a_axis(axis)],
                grid.size[a_axis(axis)],
                grid.size[b_axis(axis)]},
        queue_(axis, planes_) {}

  __attribute__((noinline)) void cross(int start, int planes) {
    const auto for_each_crossing = [&](auto body) {
      for (int index = 0; index < count_; ++index) {
        const Footprint& footprint = scratch_.footprints[index];
        const int first = max(start, footprint.first_plane);
        const int last = min(start + planes - 1, footprint.last_plane);
        if (first <= last) body(scratch_.packets[index], footprint, scratch_.windows[index], first, last);
      }
    };
    bool has_rows = true;
    if (axis_ == kZ) {
      finish();
      Box box;
      for_each_crossing([&](Packet&, const Footprint& footprint, int window, int first, int last) {
        if (window < kWindowCount) box.add(grid_, footprint, kWindows[window].rows, first, last);
      });
      has_rows = box.low_a < box.high_a && stage(grid_, box, start, planes, scratch_.staged, planes_);
    }
    for (int tap_index = 0; tap_index < taps_; ++tap_index) {
      const Tap tap = tent_tap(taps_, tap_index);
      for_each_crossing([&](Packet& packet, const Footprint& footprint, int window, int first, int last) {
        if (has_rows && window < kWindowCount) {
          queue_.push(packet, footprint, window, tap, first, last);
        } else if (footprint.is_trimmed) {
          march_by_loads<rule, true>(grid_, packet, axis_, tap, first, last);
        } else {
          march_by_loads<rule, false>(grid_, packet, axis_, tap, first, last);
        }
      });
    }
  }

  // Only then are the packets' sums complete.
  __attribute__((noinline)) void finish() { queue_.flush(); }

 private:
  const Grid& grid_;
  const int axis_, taps_, count_;
  ProjectScratch& scratch_;
  Planes planes_;
  WindowQueue<rule> queue_;
};

template <Rule rule>
void march_straight(const Grid& grid, int axis, int taps, int count, ProjectScratch& scratch) {
  int first_plane = grid.size[axis], last_plane = 0;
  for (int index = 0; index < count; ++index) {
    const Footprint& footprint = scratch.footprints[index] = footprint_of(scratch.packets[index].ray, axis);
    if (footprint.is_empty()) continue;
    first_plane = min(first_plane, footprint.first_plane);
    last_plane = max(last_plane, footprint.last_plane);
    scratch.windows[index] = window_for(footprint, grid.size[a_axis(axis)]);
  }
  SlabMarcher<rule> marcher(grid, axis, taps, count, scratch);
  for (int start = first_plane / kSlabPlanes * kSlabPlanes; start <= last_plane; start += kSlabPlanes) {
    marcher.cross(start, kSlabPlanes);
  }
  marcher.finish();
}

// `axes` has a bit for each axis that some ray follows.
template <class Body>
DRRSIM_INLINE void for_each_axis(uint32 axes, Body body) {
  for (; axes; axes &= axes - 1) body(__builtin_ctz(axes));
}

template <Rule rule>
void march_tile(const ProjectArguments& arguments, const View& view, const Tile&, int count, uint32 axes,
                ProjectScratch& scratch) {
  for_each_axis(axes, [&](int axis) {
    march_straight<rule>(arguments.grid, axis, tap_count<rule>(view), count, scratch);
  });
}

}  // namespace drrsim::DRRSIM_TARGET
