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

template <Rule rule, int axis, bool trimmed>
void march_by_loads(const Grid& grid, Packet& packet, Tap tap, int first, int last) {
  march_packet<rule, trimmed>(packet, axis, LoadSampler<axis>{grid}, tap, first, last);
}

template <Rule rule, int axis>
void march_slabs(const Grid& grid, int taps, int count, ProjectScratch& scratch) {
  constexpr int a_axis = kAxisA<axis>;
  Planes planes{
      grid.voxels, 0, grid.stride[axis], grid.stride[a_axis], grid.size[a_axis], grid.size[kAxisB<axis>]};
  int first_plane = grid.size[axis], last_plane = 0;
  for (int index = 0; index < count; ++index) {
    const Footprint& footprint = scratch.footprints[index] = footprint_of(scratch.packets[index].ray, axis);
    if (footprint.is_empty()) continue;
    first_plane = min(first_plane, footprint.first_plane);
    last_plane = max(last_plane, footprint.last_plane);
    scratch.windows[index] = window_for(footprint, planes.a_size);
  }

  WindowQueue<rule> queue(axis, planes);
  for (int start = first_plane / kSlabPlanes * kSlabPlanes; start <= last_plane; start += kSlabPlanes) {
    const auto for_each_crossing = [&](auto body) {
      for (int index = 0; index < count; ++index) {
        const Footprint& footprint = scratch.footprints[index];
        const int first = max(start, footprint.first_plane);
        const int last = min(start + kSlabPlanes - 1, footprint.last_plane);
        if (first <= last) body(scratch.packets[index], footprint, scratch.windows[index], first, last);
      }
    };
    bool has_rows = true;
    if constexpr (axis == kZ) {
      queue.flush();
      Box box;
      for_each_crossing([&](Packet&, const Footprint& footprint, int window, int first, int last) {
        if (window < kWindowCount) box.add(grid, footprint, kWindows[window].rows, first, last);
      });
      has_rows = box.low_a < box.high_a && stage(grid, box, start, scratch.staged, planes);
    }
    for (int tap_index = 0; tap_index < taps; ++tap_index) {
      const Tap tap = tent_tap(taps, tap_index);
      for_each_crossing([&](Packet& packet, const Footprint& footprint, int window, int first, int last) {
        if (has_rows && window < kWindowCount) {
          queue.push(packet, footprint, window, tap, first, last);
        } else if (footprint.is_trimmed) {
          march_by_loads<rule, axis, true>(grid, packet, tap, first, last);
        } else {
          march_by_loads<rule, axis, false>(grid, packet, tap, first, last);
        }
      });
    }
  }
  queue.flush();
}

}  // namespace drrsim::DRRSIM_TARGET
