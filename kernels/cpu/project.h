// Ray casting on a CPU. A task covers one tile of pixels, as packets of kLanes neighbouring rays. All packets
// cross one slab of planes before any goes on, so that the voxels they share are read from memory once.
#pragma once

#include "../march.h"
#include "window.h"

namespace drrsim::DRRSIM_TARGET {

constexpr int kTileRows = 128;
constexpr int kTileColumns = 32;
constexpr int kTilePackets = kTileRows * kTileColumns / kLanes;

struct Line {
  float at_zero, slope;
};

// What a packet's rays on one axis have in common.
struct Bundle {
  int first_plane, last_plane;  // Empty if first > last.
  Line low_a, low_b;            // No ray passes below these.
  int window;                   // An index of kWindows, or one of the two below.
};
constexpr int kNoWindow = kWindowCount;
constexpr int kTrimmed = kWindowCount + 1;

struct Packet {
  Ray ray;
  Sums sums;
};

struct ProjectScratch {
  Packet packets[kTilePackets];
  Bundle bundles[kTilePackets];
  Float integral[kTileRows * kTileColumns / kLanes];
};

template <class Vector, class Combine>
DRRSIM_INLINE auto reduce(Vector value, Combine combine) {
  DRRSIM_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, by_lane<Vector>([&](int lane) { return value[lane ^ distance]; }));
  }
  return value[0];
}

DRRSIM_INLINE float least(Float value, Mask active) {
  return reduce(active ? value : splat(1e30f), [](Float a, Float b) { return min(a, b); });
}
DRRSIM_INLINE float most(Float value, Mask active) { return -least(-value, active); }

struct Bound {
  Line low;
  int voxels;  // How many a window needs.
};

DRRSIM_INLINE Bound bound(Float at_zero, Float slope, Mask active, float from, float to) {
  const int lane = __builtin_ctz(lane_bits(active));
  const Line shared{at_zero[lane], slope[lane]};
  if (!any(active & ((at_zero != shared.at_zero) | (slope != shared.slope)))) return {shared, 2};
  // Between two depths, straight rays stay within the chords that join their extremes there.
  constexpr float margin = 0.02f;
  const Float start = fma(splat(from), slope, at_zero), end = fma(splat(to), slope, at_zero);
  const float low_start = least(start, active), low_end = least(end, active);
  const float extent = max(most(start, active) - low_start, most(end, active) - low_end);
  const float low_slope = (low_end - low_start) / (to - from);
  return {{low_start - margin - from * low_slope, low_slope}, int(min(extent + 2 * margin, 1e6f)) + 3};
}

DRRSIM_INLINE Bundle bundle_of(const Grid& grid, const Ray& ray, int axis) {
  const Mask active = ray.axis == axis;
  if (!any(active)) return {1, 0, {}, {}, kNoWindow};
  const float first = least(to_float(ray.first_plane), active), last = most(to_float(ray.last_plane), active);
  const Bound a = bound(ray.a_at_zero, ray.a_slope, active, first - 1, last + 1);
  const Bound b = bound(ray.b_at_zero, ray.b_slope, active, first - 1, last + 1);
  int window = axis == kZ ? kNoWindow : 0;
  const int rows = grid.size[axis == kX ? kY : kX];
  for (; window < kNoWindow; ++window) {
    const WindowShape shape = kWindows[window];
    if (a.voxels <= shape.rows && b.voxels <= shape.width && shape.rows <= rows) break;
  }
  return {int(first), int(last), a.low, b.low, any(active & ends_inside(ray)) ? kTrimmed : window};
}

template <int axis, int window>
struct WindowSampler {
  static constexpr int kRows = kWindows[window].rows, kWidth = kWindows[window].width;
  const uint16* voxels;
  int64 row_stride;
  int a_size, b_size;
  const int* offsets;
  const int* places;

  DRRSIM_INLINE Cell cell(int plane, Float a, Float b) const {
    a = into_grid(a, a_size);
    b = into_grid(b, b_size);
    Int place = truncate(b) - places[plane];
    if constexpr (kRows > 2) place += truncate(a) * kWidth;
    Int low, high, corners[2][2];
    pick_pairs<kRows, kWidth>(voxels + offsets[plane], row_stride, place, low, high);
    split_pairs(low, corners[0][0], corners[0][1]);
    split_pairs(high, corners[1][0], corners[1][1]);
    return {to_float(corners[0][0]),
            to_float(corners[0][1]),
            to_float(corners[1][0]),
            to_float(corners[1][1]),
            fraction(a),
            fraction(b)};
  }
};

template <Rule rule, int axis, int window>
void march_packet(const Grid& grid, Packet& packet, const Bundle& bundle, Tap tap, int first, int last) {
  const Ray& ray = packet.ray;
  Sums sums = packet.sums;
  if constexpr (window >= kNoWindow || axis == kZ) {
    march<rule, window == kTrimmed>(ray, LoadSampler<axis>{grid}, tap, first, last, sums);
  } else {
    constexpr WindowShape shape = kWindows[window];
    const int a_size = grid.size[kAxisA<axis>], b_size = grid.size[kZ],
              row_stride = grid.stride[kAxisA<axis>];
    alignas(64) int offsets[kSlabPlanes], places[kSlabPlanes];
    for (int step = 0; step < kSlabPlanes; step += kLanes) {
      const Int plane = min(first + step + lane_index(), splat(last));
      const Float depth = to_float(plane) + tap.offset;
      const auto corner = [&](Line low, int size) {
        return truncate(into_grid(fma(depth, splat(low.slope), splat(low.at_zero)), size));
      };
      const Int row = min(corner(bundle.low_a, a_size), splat(a_size - shape.rows));
      const Int column = corner(bundle.low_b, b_size);
      store_lanes(offsets + step, plane * grid.stride[axis] + row * row_stride + column, kLanes);
      store_lanes(places + step, shape.rows > 2 ? row * shape.width + column : column, kLanes);
    }
    const WindowSampler<axis, window> sampler{grid.voxels, row_stride,      a_size,
                                              b_size,      offsets - first, places - first};
    march<rule, false>(ray, sampler, tap, first, last, sums);
  }
  const Mask active = ray.axis == axis;
  packet.sums.integral = active ? sums.integral : packet.sums.integral;
  if constexpr (rule == Rule::target) packet.sums.peak = active ? sums.peak : packet.sums.peak;
}

template <Rule rule, int axis, int window = 0>
DRRSIM_INLINE void dispatch(const Grid& grid, Packet& packet, const Bundle& bundle, Tap tap, int first,
                            int last) {
  if (bundle.window == window)
    return march_packet<rule, axis, window>(grid, packet, bundle, tap, first, last);
  if constexpr (window < kTrimmed) dispatch<rule, axis, window + 1>(grid, packet, bundle, tap, first, last);
}

template <Rule rule, int axis>
void march_tile(const Grid& grid, int taps, int count, ProjectScratch& scratch) {
  int first_plane = grid.size[axis], last_plane = 0;
  for (int index = 0; index < count; ++index) {
    const Bundle& bundle = scratch.bundles[index] = bundle_of(grid, scratch.packets[index].ray, axis);
    if (bundle.first_plane > bundle.last_plane) continue;
    first_plane = min(first_plane, bundle.first_plane);
    last_plane = max(last_plane, bundle.last_plane);
  }
  for (int start = first_plane / kSlabPlanes * kSlabPlanes; start <= last_plane; start += kSlabPlanes) {
    for (int index = 0; index < count; ++index) {
      const Bundle& bundle = scratch.bundles[index];
      const int first = max(start, bundle.first_plane),
                last = min(start + kSlabPlanes - 1, bundle.last_plane);
      if (first > last) continue;
      for (int tap = 0; tap < taps; ++tap) {
        dispatch<rule, axis>(grid, scratch.packets[index], bundle, tent_tap(taps, tap), first, last);
      }
    }
  }
}

// A packet is a rectangle of kLanes pixels, 2^column_bits wide.
struct PacketShape {
  int column_bits;
  DRRSIM_INLINE int columns() const { return 1 << column_bits; }
  DRRSIM_INLINE int rows() const { return kLanes >> column_bits; }
  DRRSIM_INLINE Int lane_row() const { return lane_index() >> column_bits; }
  DRRSIM_INLINE Int lane_column() const { return lane_index() & (columns() - 1); }
};

DRRSIM_INLINE PacketShape choose_shape(const ProjectArguments& arguments, const View& view,
                                       const Tile& tile) {
  PacketShape best{};
  int best_cost = 1 << 30;
  for (PacketShape shape{}; shape.columns() <= kLanes; ++shape.column_bits) {
    int cost = 0;
    for (int probe = 0; probe < 2; ++probe) {
      const int row = clamp(tile.top + (1 + 2 * probe) * tile.rows / 4, view.first_row, view.last_row);
      const int column =
          clamp(tile.left + (1 + 2 * probe) * tile.columns / 4, view.first_column, view.last_column);
      const Ray ray = make_ray(arguments.grid, arguments.panel, view, row + shape.lane_row(),
                               column + shape.lane_column());
      for (int axis = 0; axis < 2; ++axis) {
        const Bundle bundle = bundle_of(arguments.grid, ray, axis);
        if (bundle.first_plane <= bundle.last_plane) cost += 8 * bundle.window;
      }
    }
    cost += shape.columns() > shape.rows() ? shape.columns() / shape.rows() / 4
                                           : shape.rows() / shape.columns() / 4;
    if (cost < best_cost) best = shape, best_cost = cost;
  }
  return best;
}

template <Rule rule>
void project_tile(const ProjectArguments& arguments, int index, ProjectScratch& scratch) {
  const Grid& grid = arguments.grid;
  const Panel& panel = arguments.panel;
  const Tile tile = tile_at(panel, kTileRows, kTileColumns, index);
  const View& view = arguments.views[tile.image];
  for (int row = 0; row < tile.rows; ++row) {
    const int64 offset = pixel_offset(panel, tile.image, tile.top + row, tile.left);
    __builtin_memset(arguments.integral + offset, 0, tile.columns * sizeof(float));
    if constexpr (rule == Rule::target) __builtin_memset(arguments.label + offset, 0, tile.columns);
  }
  if (!may_meet_grid(view, tile.top, tile.left, tile.rows, tile.columns)) return;

  const PacketShape shape = choose_shape(arguments, view, tile);
  const auto for_each_packet = [&](auto body) {
    int count = 0;
    for (int left = tile.left; left < tile.left + tile.columns; left += shape.columns()) {
      for (int top = tile.top; top < tile.top + tile.rows; top += shape.rows()) {
        if (!may_meet_grid(view, top, left, shape.rows(), shape.columns())) continue;
        body(scratch.packets[count++], top + shape.lane_row(), left + shape.lane_column());
      }
    }
    return count;
  };
  const int count = for_each_packet([&](Packet& packet, Int row, Int column) {
    packet = Packet{make_ray(grid, panel, view, row, column), Sums{}};
  });
  march_tile<rule, kX>(grid, tap_count<rule>(view), count, scratch);
  march_tile<rule, kY>(grid, tap_count<rule>(view), count, scratch);
  march_tile<rule, kZ>(grid, tap_count<rule>(view), count, scratch);
  const int64 image = pixel_offset(panel, tile.image, 0, 0);
  for_each_packet([&](const Packet& packet, Int row, Int column) {
    const Float integral = integral_of(grid, packet.ray, packet.sums);
    const Int label = label_of(arguments, integral, packet.sums.peak, row, column);
    const Int offset = row * panel.columns + column;
    for (uint32 lanes = lane_bits((row < panel.rows) & (column < panel.columns) & (integral > 0.0f)); lanes;
         lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      arguments.integral[image + offset[lane]] = integral[lane];
      if constexpr (rule == Rule::target) arguments.label[image + offset[lane]] = label[lane];
    }
  });
}

}  // namespace drrsim::DRRSIM_TARGET
