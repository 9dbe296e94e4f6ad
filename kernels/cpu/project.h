// Ray casting on a CPU. A task covers one tile of pixels, cut into packets of the shape that suits the view.
#pragma once

#include "../derivatives.h"
#include "bent.h"

namespace drrsim::DRRSIM_TARGET {

// In a gantry view, each column of pixels reads whole rows of voxels, so its tiles are tall strips.
constexpr int kStripRows = 256;
constexpr int kSquareRows = 64;

// A launch of only a few tiles would leave threads idle, so it gets smaller ones.
DRRSIM_INLINE TileShape tile_shape(const Panel& panel, bool is_strip) {
  if (is_strip) return {kStripRows, kTilePixels / kStripRows};
  const bool is_small = int64(panel.count) * panel.rows * panel.columns <= 4 * kTilePixels;
  return {kSquareRows >> is_small, kSquareRows >> is_small};
}

// Tiles start this far before the image, so that a crop's guides are those of the whole image.
DRRSIM_INLINE int overhang(float center_px) {
  return -int(clamp(center_px, -1e6f, 1e6f) + 0.5f + (1 << 20)) & (kMostCellPx - 1);
}

DRRSIM_INLINE Panel with_overhang(Panel panel) {
  panel.rows += overhang(panel.center_row), panel.columns += overhang(panel.center_column);
  return panel;
}

// Every view gets enough tasks for either shape of tile, and leaves the spare ones idle.
DRRSIM_INLINE int tasks_per_view(const Panel& panel) {
  const auto tiles = [&](TileShape shape) {
    return tiles_per_image(with_overhang(panel), shape.rows, shape.columns);
  };
  return max(tiles(tile_shape(panel, true)), tiles(tile_shape(panel, false)));
}

// A packet is a rectangle of kLanes pixels, 2^column_bits wide.
struct PacketShape {
  int column_bits;
  DRRSIM_INLINE int columns() const { return 1 << column_bits; }
  DRRSIM_INLINE int rows() const { return kLanes >> column_bits; }
  DRRSIM_INLINE Int lane_row() const { return lane_index() >> column_bits; }
  DRRSIM_INLINE Int lane_column() const { return lane_index() & (columns() - 1); }
};

// Tries each shape at two places in the tile, and takes the one with the cheapest windows.
inline PacketShape choose_shape(const ProjectArguments& arguments, const View& view, const Tile& tile) {
  const int slack = view.slab_planes > 0 ? 2 : 0;  // Bent rays drift apart.
  PacketShape best{};
  int best_cost = 1 << 30;
  for (PacketShape shape{}; shape.columns() <= kLanes; ++shape.column_bits) {
    // Among equals, the squarest is the likeliest to fit elsewhere in the tile.
    int cost = shape.rows() + shape.columns();
    for (int quarter = 1; quarter < 4; quarter += 2) {
      const int row = clamp(tile.top + quarter * tile.rows / 4, view.first_row, view.last_row);
      const int column = clamp(tile.left + quarter * tile.columns / 4, view.first_column, view.last_column);
      const Ray ray = make_ray(arguments.grid, arguments.panel, view, row + shape.lane_row(),
                               column + shape.lane_column());
      // Rays that miss the grid still have a footprint, which serves as well here.
      Footprint footprint = footprint_of(ray, ray.axis[0]);
      footprint.a.voxels += slack, footprint.b.voxels += slack;
      cost += kLanes * window_for(footprint, kLanes);
    }
    if (cost < best_cost) best = shape, best_cost = cost;
  }
  return best;
}

// Writes each packet's `values_of` to an image. They are put in order in `ordered` first, since the rows of a
// wide image evict each other from the cache.
template <class Element, class Pixel, class ValuesOf>
DRRSIM_INLINE void write_image(const Panel& panel, Pixel* image, const Tile& tile, int pitch,
                               PacketShape shape, const Packet* packets, int count, Element* ordered,
                               ValuesOf values_of) {
  using Vector = decltype(values_of(*packets));
  for_each_run(tile.rows, pitch,
               [&](int row, int column) { store_lanes(ordered + row * pitch + column, Vector{}, kLanes); });
  for (const Packet* packet = packets; packet < packets + count; ++packet) {
    const Int offset =
        (packet->top + shape.lane_row() - tile.top) * pitch + packet->left + shape.lane_column() - tile.left;
    const Vector values = values_of(*packet);
    if constexpr (sizeof(Pixel) == 1) {
      for_each_lane(values != 0, [&](int lane) { ordered[offset[lane]] = 1; });
    } else {
      DRRSIM_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) ordered[offset[lane]] = values[lane];
    }
  }
  const int top = max(tile.top, 0), left = max(tile.left, 0), columns = tile.left + tile.columns - left;
  for_each_run(tile.top + tile.rows - top, columns, [&](int row, int column) {
    const int from = (top + row - tile.top) * pitch + left + column - tile.left;
    store(image + pixel_offset(panel, 0, top + row, left + column),
          load_lanes<Vector>(ordered + from, kLanes), columns - column);
  });
}

template <Rule rule, class Scratch>
void write_tile(const ProjectArguments& arguments, int image, const Tile& tile, int pitch, PacketShape shape,
                int count, Scratch& scratch) {
  const Panel& panel = arguments.panel;
  const int64 start = pixel_offset(panel, image, 0, 0);
  const auto write = [&](auto* pixels, auto* ordered, auto values_of) DRRSIM_INLINE_LAMBDA {
    write_image(panel, pixels, tile, pitch, shape, scratch.packets, count, ordered, values_of);
  };
  const auto integral = [&](const Packet& packet) {
    return integral_of(arguments.grid, packet.ray, packet.sums);
  };
  write(arguments.integral + start, scratch.integrals, integral);
  if constexpr (rule == Rule::target) {
    write(arguments.label + start, scratch.labels, [&](const Packet& packet) {
      return label_of(arguments, integral(packet), packet.sums.peak, packet.top + shape.lane_row(),
                      packet.left + shape.lane_column());
    });
  }
  if constexpr (rule == Rule::slopes) {
    const View& view = arguments.views[image];
    for (int index = 0; index < count; ++index) {
      const Packet& packet = scratch.packets[index];
      const Line line =
          line_of(panel, view, packet.top + shape.lane_row(), packet.left + shape.lane_column());
      const Moments moments = straight_moments(arguments.grid, arguments.grid, view, line, packet.ray,
                                               integral(packet), packet.slopes);
      find_derivatives(arguments.grid, arguments.derivatives, view, line, moments,
                       scratch.derivatives[index]);
    }
    for (int channel = 0; channel < kDerivatives; ++channel) {
      write(arguments.derivatives.images + derivative_offset(panel, image, channel, 0, 0), scratch.integrals,
            [&](const Packet& packet) { return scratch.derivatives[&packet - scratch.packets][channel]; });
    }
  }
}

struct WithDerivatives : ProjectScratch {
  Float derivatives[kTilePackets][kDerivatives];
};

template <class Marching>
struct WithClasses : Marching {
  ClassSums classes[kTilePackets];
  Float class_integrals[kClassSlots][kTilePackets];
  uint16 class_halves[kClassSlots][kTilePackets];
};

// Puts each class's pixels in order in the scratch, with the label as their sign, and writes the box round
// them.
inline void write_classes(const ProjectArguments& arguments, int image, const Tile& tile, int pitch,
                          PacketShape shape, int count, ProjectScratch& scratch) {
  const Panel& panel = arguments.panel;
  const Int lane_offset = shape.lane_row() * pitch + shape.lane_column(), lane_bit = 1 << lane_index();
  float* const pixels = scratch.integrals;
  __builtin_memset(pixels, 0, sizeof scratch.integrals);
  for (int word = 0; word < kClassSlots / 64; ++word) {
    uint64 met = 0;
    for (int index = 0; index < count; ++index) met |= scratch.packets[index].classes->met[word];
    for (; met; met &= met - 1) {
      const int slot = 64 * word + __builtin_ctzll(met);
      int top = tile.rows, bottom = 0, left = tile.columns, right = 0;
      for (const Packet* packet = scratch.packets; packet < scratch.packets + count; ++packet) {
        const ClassSums& sums = *packet->classes;
        if (!sums.has_met(slot)) continue;
        const int row = packet->top - tile.top, column = packet->left - tile.left;
        top = min(top, row), bottom = max(bottom, row + shape.rows());
        left = min(left, column), right = max(right, column + shape.columns());
        const Float integral =
            max(sums.integrals[slot * kTilePackets] * arguments.classes[slot].value_per_weight, splat(0.0f));
        const Mask is_set =
            is_labelled(arguments, integral, (lane_bit & int(sums.halves[slot * kTilePackets])) != 0,
                        packet->top + shape.lane_row(), packet->left + shape.lane_column());
        const Float both = is_set ? -integral : integral;
        DRRSIM_UNROLL
        for (int lane = 0; lane < kLanes; ++lane)
          pixels[row * pitch + column + lane_offset[lane]] = both[lane];
      }
      const int first_row = max(top, -tile.top), first_column = max(left & -kLanes, -tile.left);
      const int columns = min((right + kLanes - 1) & -kLanes, tile.columns) - first_column;
      const int64 start =
          class_offset(arguments, slot, image, tile.top + first_row, tile.left + first_column);
      for_each_run(min(bottom, tile.rows) - first_row, columns, [&](int row, int column) {
        const Float both = load(pixels + (first_row + row) * pitch + first_column + column);
        const int64 to = start + int64(row) * panel.columns + column;
        if (arguments.integral) store(arguments.integral + to, abs(both), columns - column);
        if (arguments.label) store(arguments.label + to, Int(UInt(to_bits(both)) >> 31), columns - column);
      });
      __builtin_memset(pixels + top * pitch, 0, (bottom - top) * pitch * sizeof *pixels);
    }
  }
}

// The kind of scratch decides whether rays are bent.
template <Rule rule, class Scratch>
void project_tile(const ProjectArguments& arguments, int task, Scratch& scratch) {
  const Grid& grid = arguments.grid;
  const Panel& panel = arguments.panel;
  const int image = task / tasks_per_view(panel);
  const View& view = arguments.views[image];
  const TileShape extent = tile_shape(panel, view.point.per_row[kX] == 0 && view.point.per_row[kY] == 0);
  Tile tile = tile_at(with_overhang(panel), extent.rows, extent.columns, task % tasks_per_view(panel));
  if (tile.image > 0) return;
  tile.top -= overhang(panel.center_row), tile.left -= overhang(panel.center_column);

  constexpr bool is_mask = rule == Rule::target || rule == Rule::classes;
  if (!is_wanted(panel, view, is_mask, tile.top, tile.left, tile.rows, tile.columns)) {
    if constexpr (rule != Rule::classes)
      write_tile<rule>(arguments, image, tile, extent.columns, {}, 0, scratch);
    return;
  }

  const PacketShape shape =
      has_guides(view) ? PacketShape{__builtin_ctz(kPacketColumns)} : choose_shape(arguments, view, tile);
  // The packets of a block follow each other.
  const TileShape block =
      has_guides(view) ? packet_run<rule>(grid, view) : TileShape{shape.rows(), shape.columns()};
  const int down = (tile.rows + block.rows - 1) / block.rows;
  const int across = (tile.columns + block.columns - 1) / block.columns;
  // Packets that follow each other along z share cache lines.
  const bool runs_down =
      __builtin_fabsf(view.point.per_row[kZ]) >= __builtin_fabsf(view.point.per_column[kZ]);
  int count = 0;
  uint32 axes = 0;
  const auto add_packet = [&](int top, int left) {
    if (!is_wanted(panel, view, is_mask, top, left, shape.rows(), shape.columns())) return;
    const Ray ray = make_ray(grid, panel, view, top + shape.lane_row(), left + shape.lane_column());
    if (!any(ray.axis != kMissed)) return;
    Packet& packet = scratch.packets[count++];
    packet.ray = ray, packet.top = top, packet.left = left;
    packet.sums.integral = packet.sums.peak = packet.sums.moment = splat(0.0f);
    if constexpr (rule == Rule::slopes) packet.slopes = {};
    if constexpr (rule == Rule::classes) {
      packet.mm_taper = splat(0.0f), packet.classes = scratch.classes + count - 1;
      *packet.classes = {{}, scratch.class_integrals[0] + count - 1, scratch.class_halves[0] + count - 1};
    }
    axes |= any(ray.axis == int(kX)) << kX | any(ray.axis == int(kY)) << kY | any(ray.axis == int(kZ)) << kZ;
  };
  for_each_run<1>(runs_down ? across : down, runs_down ? down : across, [&](int outer, int inner) {
    const int top = (runs_down ? inner : outer) * block.rows,
              left = (runs_down ? outer : inner) * block.columns;
    for (int row = top; row < min(top + block.rows, tile.rows); row += shape.rows()) {
      for (int column = left; column < min(left + block.columns, tile.columns); column += shape.columns())
        add_packet(tile.top + row, tile.left + column);
    }
  });

  march_tile<rule>(arguments, view, tile, count, axes, scratch);

  if constexpr (rule == Rule::classes) {
    write_classes(arguments, image, tile, extent.columns, shape, count, scratch);
  } else {
    write_tile<rule>(arguments, image, tile, extent.columns, shape, count, scratch);
  }
}

}  // namespace drrsim::DRRSIM_TARGET
