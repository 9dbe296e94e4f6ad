// A field changes little from one pixel to the next. So only every fourth or eighth ray each way, a guide, is
// traced through it, and the rays in the cell between four guides interpolate their segments. A cell that
// meets a loose segment in matter is given up, and left to be traced ray by ray.
#pragma once

#include "../bend.h"
#include "slabs.h"

namespace drrsim::DRRSIM_TARGET {

// A packet takes whole columns of the smallest cell. Each place that it can have in a cell is a part.
constexpr int kPacketColumns = kLanes / kLeastCellPx;
constexpr int kMaxParts = kMostCellPx * kMostCellPx / kLanes;
// Enough for a square tile, with room for the loads of the last cells' neighbours.
constexpr int kMaxGuides = 336;

enum Parameter : int { kAAtZero, kASlope, kBAtZero, kBSlope, kMmPerPlane, kMmTaper, kParameters };
enum Verdict : int { kInAir, kMarch, kGiveUp };
// A guide's state has a bit for each face of the hull that it stays beyond in this slab, and these two.
constexpr int kBeyondAll = (1 << 2 * kHullSlabs) - 1;
constexpr int kIsWhole = kBeyondAll + 1, kIsTaut = 2 * kIsWhole;  // Taut: it has no loose segment.

// Bilinear weights of the four guides round a cell.
struct CellWeights {
  Float top_left, top_right, bottom_left, bottom_right;

  DRRSIM_INLINE CellWeights of_lane(int lane) const {
    return {splat(top_left[lane]), splat(top_right[lane]), splat(bottom_left[lane]),
            splat(bottom_right[lane])};
  }

  // `read` takes the offset of a guide from the top left one.
  template <class Read>
  DRRSIM_INLINE Float mix(int across, Read read) const {
    return fma(read(0), top_left, read(1) * top_right) +
           fma(read(across), bottom_left, read(across + 1) * bottom_right);
  }
};

struct CellFootprints {
  Bands a, b;
  Int windows;
};

// Only a few packets are aimed at a time, so that they stay in the first cache.
constexpr int kAimedPackets = 16;

struct Aimed {
  Packet packet;
  Float mm_taper;
  Sums* total;
  int64 ticket;
};

struct GuideScratch {
  Ray rays[kMaxGuides / kLanes];
  Path paths[kMaxGuides / kLanes];
  Int beyond[kMaxGuides / kLanes];  // Of each last knot.
  // A cell has the number of the guide at its top left.
  alignas(64) float parameters[kParameters][kMaxGuides];
  alignas(64) int axes[kMaxGuides], states[kMaxGuides], verdicts[kMaxGuides];
  CellFootprints footprints[kMaxParts][kMaxGuides / kLanes];
  CellWeights weights[kMaxParts];
  Aimed aimed[kAimedPackets];
  int cells[kTilePackets], parts[kTilePackets];
  bool is_guided[kTilePackets];
  Sums totals[kTilePackets];
};

DRRSIM_INLINE Int faces_beyond(const Hull& hull, const Triple& point) {
  Float on_slabs[kHullSlabs] = {point[kX], point[kY], point[kZ]};
  add_diagonals(on_slabs);
  Int faces = splat(0);
  DRRSIM_UNROLL
  for (int slab = 0; slab < kHullSlabs; ++slab) {
    // The margin is for the sag of the chords.
    faces |= (on_slabs[slab] <= hull.low[slab] - 1) & (1 << 2 * slab);
    faces |= (on_slabs[slab] >= hull.high[slab] + 1) & (2 << 2 * slab);
  }
  return faces;
}

// Starts to fetch the nodes that the path will read next. A field is too large for the nearer caches.
DRRSIM_INLINE void prefetch_nodes(const Bender& bender, const Ray& ray, const Path& path) {
  const Float depth = fma(path.pace, splat(float(bender.slab_planes)), path.along);
  const int64 row = int64(bender.fields.size[kX]) * kNodeFloats, plane = row * bender.fields.size[kY];
  Triple share;
  const NodeIndices indices(node_below(bender.fields, bender.straight_at(ray, depth), share));
  DRRSIM_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    // Neighbours take turns at the two nodes in x.
    const float* node = bender.nodes + indices[lane] + lane % 2 * kNodeFloats;
    __builtin_prefetch(node), __builtin_prefetch(node + row);
    __builtin_prefetch(node + plane), __builtin_prefetch(node + plane + row);
  }
}

// The guides of one tile, whose corner must be one.
template <Rule rule>
class Guides {
 public:
  DRRSIM_INLINE Guides(const ProjectArguments& arguments, const View& view, const Tile& tile, int count,
                       ProjectScratch& marching, GuideScratch& scratch)
      : arguments_(arguments),
        view_(view),
        marching_(marching),
        scratch_(scratch),
        count_(count),
        parts_(view.cell_px * view.cell_px / kLanes),
        across_((tile.columns + view.cell_px - 1) / view.cell_px + 1),
        vectors_((((tile.rows + view.cell_px - 1) / view.cell_px + 1) * across_ + kLanes - 1) / kLanes) {
    const int cell_px = view.cell_px, parts_across = cell_px / kPacketColumns;
    for (int part = 0; part < parts_; ++part) {
      const Int row = part / parts_across * kLeastCellPx + lane_index() / kPacketColumns;
      const Int column = part % parts_across * kPacketColumns + lane_index() % kPacketColumns;
      const Float down = to_float(row) / float(cell_px), right = to_float(column) / float(cell_px);
      scratch.weights[part] = {(1.0f - down) * (1.0f - right), (1.0f - down) * right, down * (1.0f - right),
                               down * right};
    }
    // A guide that misses the hull still steers rays that meet it.
    View everywhere = view;
    for (int slab = 0; slab < kHullSlabs; ++slab)
      everywhere.hull.low[slab] = -1e30f, everywhere.hull.high[slab] = 1e30f;
    for (int vector = 0; vector < vectors_; ++vector) {
      const Int guide = vector * kLanes + lane_index();
      const Int row = truncate((to_float(guide) + 0.5f) / float(across_));
      scratch.rays[vector] = make_ray(arguments.grid, arguments.panel, everywhere, tile.top + row * cell_px,
                                      tile.left + (guide - row * across_) * cell_px);
      store_lanes(scratch.axes + vector * kLanes, scratch.rays[vector].axis, kLanes);
    }
    for (int index = 0; index < count; ++index) {
      const Packet& packet = marching.packets[index];
      const int top = packet.top - tile.top, left = packet.left - tile.left;
      scratch.cells[index] = top / cell_px * across_ + left / cell_px;
      scratch.parts[index] = top % cell_px / kLeastCellPx * parts_across + left % cell_px / kPacketColumns;
      scratch.is_guided[index] = false;
      scratch.totals[index] = Sums{};
    }
  }

  // Takes the cells whose guides all follow this axis.
  void march(int axis) {
    const Bender bender(arguments_, view_, axis);
    bool is_mine[kTilePackets];
    int slab = start(bender, is_mine);
    SlabMarcher<rule> marcher(arguments_.grid, axis, tap_count<rule>(view_), marching_.staged);
    int aimed = 0;
    const auto collect = [&](int turn) DRRSIM_INLINE_LAMBDA -> Aimed& {
      Aimed& slot = scratch_.aimed[turn & (kAimedPackets - 1)];
      if (turn >= 0) {
        marcher.finish(slot.ticket);
        add_segment({slot.packet.ray, slot.mm_taper}, slot.packet.sums, *slot.total);
      }
      return slot;
    };
    for (; advance_guides(bender, slab); ++slab) {
      const int start = slab * bender.slab_planes, first = max(start, kBorderBefore);
      const int last = min(start + bender.slab_planes - 1, arguments_.grid.size[axis] - 1 - kBorderAfter);
      if (!judge_cells(axis, first, last)) continue;
      const auto for_each_crossing = [&](auto body) DRRSIM_INLINE_LAMBDA {
        for (int index = 0; index < count_; ++index) {
          const int cell = scratch_.cells[index], verdict = is_mine[index] ? scratch_.verdicts[cell] : kInAir;
          if (verdict == kGiveUp) is_mine[index] = scratch_.is_guided[index] = false;
          if (verdict != kMarch) continue;
          const CellFootprints& found = scratch_.footprints[scratch_.parts[index]][cell / uint32(kLanes)];
          const int lane = cell % uint32(kLanes);
          body(index, Footprint{first, last, found.a[lane], found.b[lane], false}, found.windows[lane]);
        }
      };
      marcher.enter(start, bender.slab_planes, [&](auto take) {
        for_each_crossing([&](int, const Footprint& footprint, int window) { take(footprint, window); });
      });
      for_each_crossing([&](int index, const Footprint& footprint, int window) DRRSIM_INLINE_LAMBDA {
        Aimed& slot = collect(aimed++ - kAimedPackets);
        aim(index, axis, slot);
        marcher.march(slot.packet, footprint, window);
        slot.ticket = marcher.ticket();
      });
    }
    for (int turn = aimed - kAimedPackets; turn < aimed; ++turn) collect(turn);
  }

 private:
  // Returns the first slab.
  int start(const Bender& bender, bool* is_mine) {
    alignas(64) int is_needed[kMaxGuides]{};
    for (int index = 0; index < count_; ++index) {
      const int cell = scratch_.cells[index],
                corners[] = {cell, cell + 1, cell + across_, cell + across_ + 1};
      is_mine[index] = true;
      for (const int guide : corners) is_mine[index] &= scratch_.axes[guide] == bender.axis;
      for (const int guide : corners) is_needed[guide] |= is_mine[index];
      scratch_.is_guided[index] |= is_mine[index];
    }
    float slab = 1e6f;
    for (int vector = 0; vector < vectors_; ++vector) {
      Ray& ray = scratch_.rays[vector];
      Path& path = scratch_.paths[vector];
      const Mask is_traced = load_lanes<Int>(is_needed + vector * kLanes, kLanes) != 0;
      ray.entry = splat(view_.hull.low[bender.axis]), ray.exit = splat(view_.hull.high[bender.axis]);
      path = any(is_traced) ? start_path(bender, ray, ray.low_end, ray.high_end) : Path{};
      path.leave = is_traced ? path.leave : splat(-1e30f);
      scratch_.beyond[vector] = faces_beyond(arguments_.grid.hull, bender.to_xyz(path.knot));
      slab = min(least(to_float(path.slab), path.goes_on()), slab);
    }
    return int(slab);
  }

  // Takes every guide across one slab, and returns whether any had further to go.
  __attribute__((noinline)) bool advance_guides(const Bender& bender, int slab) {
    bool goes_on = false;
    for (int vector = 0; vector < vectors_; ++vector) {
      Path& path = scratch_.paths[vector];
      Int state = splat(kBeyondAll | kIsTaut);
      const auto on_whole = [&](const Segment& segment) {
        const Float values[] = {segment.a_at_zero, segment.a_slope,      segment.b_at_zero,
                                segment.b_slope,   segment.mm_per_plane, segment.mm_taper};
        DRRSIM_UNROLL
        for (int index = 0; index < kParameters; ++index)
          store(scratch_.parameters[index] + vector * kLanes, values[index]);
        state |= (segment.axis != kMissed) & kIsWhole;
      };
      const auto on_loose = [&](const Segment& segment) { state &= ~((segment.axis != kMissed) & kIsTaut); };
      goes_on |= any(path.goes_on());
      for (Mask active; active = path.goes_on() & (path.slab == slab), any(active);) {
        advance<rule>(bender, scratch_.rays[vector], path, active, on_whole, on_loose);
        const Int beyond = faces_beyond(arguments_.grid.hull, bender.to_xyz(path.knot));
        state &= (beyond & scratch_.beyond[vector]) | ~(active & kBeyondAll);
        scratch_.beyond[vector] = beyond;
        prefetch_nodes(bender, scratch_.rays[vector], path);
      }
      store_lanes(scratch_.states + vector * kLanes, state, kLanes);
    }
    return goes_on;
  }

  // Finds each cell's verdict and footprints, and returns whether any is not in air.
  __attribute__((noinline)) bool judge_cells(int axis, int first, int last) {
    bool meets_matter = false;
    for (int cell = 0; cell < vectors_ * kLanes - across_; cell += kLanes) {
      const auto state = [&](int offset) { return load_lanes<Int>(scratch_.states + cell + offset, kLanes); };
      const Int shared = state(0) & state(1) & state(across_) & state(across_ + 1);
      const Int usual = first > last ? (shared & kIsTaut ? splat(int(kInAir)) : splat(int(kGiveUp)))
                                     : (shared & kIsWhole ? splat(int(kMarch)) : splat(int(kGiveUp)));
      const Int verdict = shared & kBeyondAll ? splat(int(kInAir)) : usual;
      store_lanes(scratch_.verdicts + cell, verdict, kLanes);
      meets_matter |= any(verdict != int(kInAir));
      if (!any(verdict == int(kMarch))) continue;
      for (int part = 0; part < parts_; ++part) {
        const Bands a = bound_cells(cell, part, 0, first, last), b = bound_cells(cell, part, 1, first, last);
        scratch_.footprints[part][cell / kLanes] = {
            a, b, windows_for(a.voxels, b.voxels, arguments_.grid.size[a_axis(axis)])};
      }
    }
    return meets_matter;
  }

  // Interpolated rays stay between those at their packet's corners.
  DRRSIM_INLINE Bands bound_cells(int cell, int part, int side, int first, int last) const {
    Float ends[2][4], lows[2];
    DRRSIM_UNROLL
    for (int end = 0; end < 2; ++end) {
      const Float depth = splat(float(end ? last + 1 : first - 1));
      const auto at_depth = [&](int offset) {
        return fma(depth, load(scratch_.parameters[2 * side + 1] + cell + offset),
                   load(scratch_.parameters[2 * side] + cell + offset));
      };
      DRRSIM_UNROLL
      for (int corner = 0; corner < 4; ++corner) {
        const int lane = corner / 2 * (kLanes - kPacketColumns) + corner % 2 * (kPacketColumns - 1);
        ends[end][corner] = scratch_.weights[part].of_lane(lane).mix(across_, at_depth);
      }
      lows[end] = min(min(ends[end][0], ends[end][1]), min(ends[end][2], ends[end][3]));
    }
    Float extent = splat(0.0f);
    DRRSIM_UNROLL
    for (int corner = 0; corner < 8; ++corner)
      extent = max(ends[corner / 4][corner % 4] - lows[corner / 4], extent);
    return bands_from(lows[0], lows[1], extent, float(first - 1), float(last + 1));
  }

  DRRSIM_INLINE void aim(int index, int axis, Aimed& slot) const {
    const float* corner = scratch_.parameters[0] + scratch_.cells[index];
    const CellWeights weights = scratch_.weights[scratch_.parts[index]];
    const int across = across_;
    const auto interpolated = [&](Parameter parameter) DRRSIM_INLINE_LAMBDA {
      return weights.mix(across, [&](int offset) { return splat(corner[parameter * kMaxGuides + offset]); });
    };
    Ray& ray = slot.packet.ray;
    ray.axis = splat(axis);
    ray.a_at_zero = interpolated(kAAtZero), ray.a_slope = interpolated(kASlope);
    ray.b_at_zero = interpolated(kBAtZero), ray.b_slope = interpolated(kBSlope);
    ray.mm_per_plane = interpolated(kMmPerPlane), slot.mm_taper = interpolated(kMmTaper);
    slot.packet.sums = Sums{};
    slot.total = scratch_.totals + index;
  }

  const ProjectArguments& arguments_;
  const View& view_;
  ProjectScratch& marching_;
  GuideScratch& scratch_;
  const int count_, parts_, across_, vectors_;
};

}  // namespace drrsim::DRRSIM_TARGET
