// Marches the bent rays of one tile. Each slab gives every packet a new straight segment, and with it a new
// footprint; the slab is then crossed just as by straight rays.
#pragma once

#include "cells.h"

namespace drrsim::DRRSIM_TARGET {

struct BentPacket {
  Ray straight;
  Path path;
  Sums total;
};

struct BentScratch : ProjectScratch {
  BentPacket bent[kTilePackets];
  CellScratch cells;
};

template <Rule rule>
__attribute__((noinline)) void march_loose(const Grid& grid, int taps, const Segment& segment, Sums& total,
                                           ClassSums* classes) {
  Packet packet{segment, Sums{}, segment.mm_taper, classes, 0, 0, {}};
  for (int axis = 0; axis < 3; ++axis) {
    const Mask active = segment.axis == axis;
    if (!any(active)) continue;
    const int first = int(least(to_float(segment.first_plane), active));
    const int last = int(most(to_float(segment.last_plane), active));
    for (int tap = 0; tap < taps; ++tap)
      march_by_loads<rule, true>(grid, packet, axis, tent_tap(taps, tap), first, last);
  }
  add_segment(segment, packet.sums, total);
}

template <Rule rule>
void march_bent(const ProjectArguments& arguments, const View& view, int axis, int count,
                BentScratch& scratch) {
  const Grid& grid = arguments.grid;
  const Bender bender(arguments, view, axis);
  const int taps = tap_count<rule>(view);
  int slab = 1 << 30;
  for (int index = 0; index < count; ++index) {
    BentPacket& bent = scratch.bent[index];
    bent.path = start_path(bender, bent.straight, bent.straight.low_end, bent.straight.high_end);
    slab = min(slab, int(min(least(to_float(bent.path.slab), bent.path.goes_on()), 1e6f)));
    scratch.footprints[index] = {};
  }

  SlabMarcher<rule> marcher(grid, axis, taps, scratch.staged);
  for (bool goes_on = true; goes_on; ++slab) {
    goes_on = false;
    for (int index = 0; index < count; ++index) {
      BentPacket& bent = scratch.bent[index];
      Packet& packet = scratch.packets[index];
      Footprint& footprint = scratch.footprints[index];
      if (!footprint.is_empty()) add_segment({packet.ray, packet.mm_taper}, packet.sums, bent.total);
      footprint.first_plane = 1, footprint.last_plane = 0;
      if (!any(bent.path.goes_on())) continue;
      // One more round collects this slab's sums.
      goes_on = true;
      const auto on_whole = [&](const Segment& segment) {
        packet.ray = segment, packet.mm_taper = segment.mm_taper, packet.sums = Sums{};
        const Mask active = segment.axis == axis;
        if (!any(active)) return;
        const int lane = __builtin_ctz(lane_bits(active));
        footprint = footprint_on(segment, active, segment.first_plane[lane], segment.last_plane[lane]);
        footprint.a.voxels = max(footprint.a.voxels, kLeastBentRows);
        scratch.windows[index] = window_for(footprint, grid.size[a_axis(axis)]);
      };
      const auto on_loose = [&](const Segment& segment) {
        march_loose<rule>(grid, taps, segment, bent.total, packet.classes);
      };
      for (Mask active; active = bent.path.goes_on() & (bent.path.slab == slab), any(active);) {
        const Probe probe = first_probe(bender, bent.straight, bent.path);
        advance<rule>(bender, bent.straight, bent.path, probe, active, on_whole, on_loose);
      }
    }
    marcher.cross(slab * bender.slab_planes, bender.slab_planes, count, scratch);
    marcher.finish();
  }
}

template <class T>
DRRSIM_INLINE void swap(T& a, T& b) {
  const T kept = a;
  a = b, b = kept;
}

// Moves the packets that guides could not serve to the front, and returns their number.
template <Rule rule>
int march_guided(const ProjectArguments& arguments, const View& view, const Tile& tile, int count,
                 BentScratch& scratch) {
  Cells<rule>(arguments, view, tile, count, scratch, scratch.cells).march();
  int left_over = 0;
  for (int index = 0; index < count; ++index) {
    if (scratch.cells.is_guided[index]) {
      scratch.bent[index].total = scratch.cells.totals[index];
    } else {
      if constexpr (rule == Rule::classes) scratch.packets[index].classes->clear();
      swap(scratch.bent[index], scratch.bent[left_over]);
      swap(scratch.packets[index], scratch.packets[left_over]);
      ++left_over;
    }
  }
  return left_over;
}

// Leaves each packet as a straight one would be left, with one mm to a plane.
template <Rule rule>
void march_tile(const ProjectArguments& arguments, const View& view, const Tile& tile, int count, uint32 axes,
                BentScratch& scratch) {
  for (int index = 0; index < count; ++index) {
    scratch.bent[index].straight = scratch.packets[index].ray;
    scratch.bent[index].total = Sums{};
  }
  const int traced = has_guides(view) ? march_guided<rule>(arguments, view, tile, count, scratch) : count;
  for_each_axis(traced ? axes : 0,
                [&](int axis) { march_bent<rule>(arguments, view, axis, traced, scratch); });
  for (int index = 0; index < count; ++index) {
    Packet& packet = scratch.packets[index];
    packet.ray.axis = scratch.bent[index].straight.axis;
    packet.ray.mm_per_plane = splat(1.0f);
    packet.sums = scratch.bent[index].total;
  }
}

}  // namespace drrsim::DRRSIM_TARGET
