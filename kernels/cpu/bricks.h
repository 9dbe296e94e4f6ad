// Back projection on a CPU. A task owns one brick of voxels and takes every ray through it, in a fixed order.
// So no two threads add to one voxel, and the brick stays in the cache for all the views.
//
// Each cell keeps its four corners' sums side by side, which makes a sample one addition of four floats.
#pragma once

#include "../values.h"

namespace drrsim::DRRSIM_TARGET {

using Quad = float __attribute__((vector_size(16)));

constexpr int kBrickCells = kBrickVoxels + 1;
constexpr int kCellStrides[] = {1, kBrickCells, kBrickCells * kBrickCells};
// Samples that miss the brick go to cells after it. There are several, so that they need not wait in line.
constexpr int kSpareCell = kBrickCells * kBrickCells * kBrickCells;

struct BrickScratch {
  Quad cells[kSpareCell + kBrickCells];
  Float amounts[kBrickCells][4];
  Int places[kBrickCells];
};

class Brick {
 public:
  DRRSIM_INLINE Brick(const BrickArguments& arguments, int index, BrickScratch& scratch)
      : arguments_(arguments), grid_(arguments.grid), scratch_(scratch) {
    for (int axis = 0; axis < 3; index /= arguments.bricks[axis++]) {
      const int place = index % arguments.bricks[axis], count = voxels_along(grid_, axis);
      first_[axis] = kBorderBefore + place * count / arguments.bricks[axis];
      last_[axis] = kBorderBefore + (place + 1) * count / arguments.bricks[axis] - 1;
      low_[axis] = first_[axis] == kBorderBefore && is_extended(grid_, axis, 0) ? -1e9f : first_[axis] - 1.0f;
      high_[axis] = last_[axis] == count && is_extended(grid_, axis, 1) ? 1e9f : last_[axis] + 1.0f;
    }
  }

  // Returns whether any ray along the axis has met the brick.
  template <int axis>
  bool gather_rays() {
    is_clear_ = false;
    for (int image = 0; image < arguments_.images.count; ++image) {
      const Tile shadow = shadow_in(image);
      if (shadow.rows <= 0 || shadow.columns <= 0 || !may_follow(axis, shadow)) continue;
      for (int top = 0; top < shadow.rows; top += kQuads) {
        for (int left = 0; left < shadow.columns; left += 4) add_packet<axis>(shadow, top, left);
      }
    }
    return is_clear_;
  }

  // Gives each voxel the sums of the four cells that it is a corner of.
  template <int axis, bool has_sums = true>
  void write(bool adds) const {
    constexpr int a = kCellStrides[a_axis(axis)], b = kCellStrides[b_axis(axis)];
    const Values& values = arguments_.values;
    const int columns = last_[kX] - first_[kX] + 1;
    for (int z = first_[kZ]; z <= last_[kZ]; ++z) {
      for (int y = first_[kY]; y <= last_[kY]; ++y) {
        const Quad* cell = scratch_.cells + 1 + (y - first_[kY] + 1) * kCellStrides[kY] +
                           (z - first_[kZ] + 1) * kCellStrides[kZ];
        float* voxel = arguments_.result + values.first + (first_[kX] - kBorderBefore) * values.stride[kX] +
                       (y - kBorderBefore) * values.stride[kY] + (z - kBorderBefore) * values.stride[kZ];
        for (int x = 0; x < columns; x += kLanes, cell += kLanes, voxel += kLanes * values.stride[kX]) {
          Float parts[4]{};
          DRRSIM_UNROLL
          for (int row = 0; row < 4 * has_sums; ++row) {
            const auto at = [&](int offset) {
              return load_lanes<Float>(cell + row * kQuads - offset, kQuads);
            };
            const auto mixed = [](Float low, Float high, int bit) {
              return (lane_index() & bit) != 0 ? high : low;
            };
            parts[row] = mixed(mixed(at(0), at(b), 1), mixed(at(a), at(a + b), 1), 2);
          }
          transpose_quads(parts);
          const Float shuffled = (parts[0] + parts[1]) + (parts[2] + parts[3]);
          const Float sums =
              by_lane<Float>([&](int lane) { return shuffled[lane % kQuads * 4 + lane / kQuads]; });
          if (values.stride[kX] == 1) {
            store(voxel, adds ? load(voxel, columns - x) + sums : sums, columns - x);
            continue;
          }
          for (int lane = 0; lane < min(kLanes, columns - x); ++lane) {
            float& own = voxel[lane * values.stride[kX]];
            own = adds ? own + sums[lane] : sums[lane];
          }
        }
      }
    }
  }

 private:
  // The pixels whose rays can come near. An open end reaches as far as the rays do.
  Tile shadow_in(int image) const {
    const Panel& panel = arguments_.images;
    const View& view = arguments_.views[image];
    const float reach_px[] = {max(panel.center_column, panel.columns - panel.center_column),
                              max(panel.center_row, panel.rows - panel.center_row)};
    const auto farthest = [&](int axis, float sign) {
      const auto at = [&](float t) {
        const auto part = [&](const float* point, const float* direction) {
          return point[axis] + t * direction[axis];
        };
        return sign * part(view.point.center, view.direction.center) +
               __builtin_fabsf(part(view.point.per_column, view.direction.per_column)) * reach_px[0] +
               __builtin_fabsf(part(view.point.per_row, view.direction.per_row)) * reach_px[1];
      };
      return sign * max(at(view.source_t), at(view.detector_t));
    };
    float low_px[] = {1e6f, 1e6f}, high_px[] = {-1e6f, -1e6f};
    for (int start = 0; start < 8; start += kLanes) {
      const Int corner = (start + lane_index()) & 7;
      const Triple seen =
          seen_in(view, by_axis([&](int axis) {
                    // Taps reach up to one voxel further.
                    const float low = max(low_[axis], min(farthest(axis, -1), first_[axis] - 1.0f)) - 1;
                    const float high = min(high_[axis], max(farthest(axis, 1), last_[axis] + 1.0f)) + 1;
                    return (corner >> axis & 1) != 0 ? splat(high) : splat(low);
                  }));
      for (int side = 0; side < 2; ++side) {
        low_px[side] = min(team_least(seen[2] > 0.0f ? seen[side] : splat(-1e6f)), low_px[side]);
        high_px[side] = max(team_most(seen[2] > 0.0f ? seen[side] : splat(1e6f)), high_px[side]);
      }
    }
    const auto pixel = [](float place, int size) { return int(clamp(place + 1, 0.0f, float(size))); };
    const int left = pixel(low_px[0] + panel.center_column - 0.1f, panel.columns);
    const int top = pixel(low_px[1] + panel.center_row - 0.1f, panel.rows);
    return {image, top, left, pixel(high_px[1] + panel.center_row + 0.1f, panel.rows) - top,
            pixel(high_px[0] + panel.center_column + 0.1f, panel.columns) - left};
  }

  // False only if all of these pixels' rays move faster along some other axis.
  bool may_follow(int axis, const Tile& pixels) const {
    const Float down = to_float(pixels.top + (lane_index() & 1) * pixels.rows) - arguments_.images.center_row;
    const Float right =
        to_float(pixels.left + (lane_index() >> 1 & 1) * pixels.columns) - arguments_.images.center_column;
    const auto speed = [&](int along) {
      return component_at(arguments_.views[pixels.image].direction, along, down, right);
    };
    const Float own = 1.001f * abs(speed(axis));
    for (int other = 0; other < 3; ++other) {
      if (!any(speed(other) <= own) || !any(speed(other) >= -own)) return false;
    }
    return true;
  }

  template <int axis>
  DRRSIM_INLINE void add_packet(const Tile& shadow, int top, int left) {
    const Panel& panel = arguments_.images;
    const View& view = arguments_.views[shadow.image];
    const Int down = top + (lane_index() >> 2), right = left + (lane_index() & 3);
    // The brick is a tighter bound than the hull.
    const Line line = unbounded_line(view, to_float(shadow.top + down) - panel.center_row,
                                     to_float(shadow.left + right) - panel.center_column);
    const Ray ray = ray_along(grid_, view, line);
    // Planes past an open end belong to its brick.
    Float enter = max(to_float(ray.first_plane), splat(low_[axis] + 1)),
          leave = min(to_float(ray.last_plane), splat(high_[axis] - 1));
    const auto narrow = [&](int across, Float at_zero, Float slope) {
      const Float margin = abs(slope) + 0.01f;
      keep_between(low_[across] - margin, high_[across] + margin, at_zero, reciprocal(slope), enter, leave);
    };
    narrow(a_axis(axis), ray.a_at_zero, ray.a_slope), narrow(b_axis(axis), ray.b_at_zero, ray.b_slope);
    const Mask active =
        (ray.axis == axis) & (down < shadow.rows) & (right < shadow.columns) & (enter <= leave);
    if (!any(active)) return;
    if (!is_clear_) __builtin_memset(scratch_.cells, 0, sizeof scratch_.cells), is_clear_ = true;
    const int first = -int(__builtin_floorf(most(-enter, active))),
              last = int(__builtin_floorf(most(leave, active)));
    Quad rows[kQuads];
    DRRSIM_UNROLL
    for (int row = 0; row < kQuads; ++row) {
      const int64 offset =
          pixel_offset(panel, shadow.image, min(shadow.top + top + row, panel.rows - 1), shadow.left + left);
      rows[row] = load_lanes<Quad>(arguments_.weights + offset, panel.columns - shadow.left - left);
      __builtin_prefetch(arguments_.weights + offset + kQuads * panel.columns);
    }
    const Float weight = by_lane<Float>([&](int lane) { return rows[lane / 4][lane % 4]; });
    const bool is_trimmed = any(active & ends_inside(ray, splat(first), splat(last)));
    const int taps = taps_of(view, arguments_.is_siddon);
    for (int tap = 0; tap < taps; ++tap) {
      for (int start = first; start <= last; start += kBrickCells) {
        const int count = min(last - start + 1, kBrickCells);
        if (is_trimmed || arguments_.is_siddon) {
          place<axis>({ray, tent_tap(taps, tap), weight, arguments_.is_siddon != 0, is_trimmed}, start,
                      count);
        } else {
          place<axis>({ray, tent_tap(taps, tap), weight, false, false}, start, count);
        }
        add(lane_bits(active), count);
      }
    }
  }

  // Works out the cells and the amounts of `count` planes.
  template <int axis>
  DRRSIM_INLINE void place(const Spreader& spreader, int start, int count) {
    constexpr int a = a_axis(axis), b = b_axis(axis), kBytes = sizeof(Quad);
    const auto middle = [&](int along) { return splat(0.5f * (first_[along] + last_[along])); };
    const auto half = [&](int along) { return splat(0.5f * (last_[along] - first_[along]) + 1); };
    const Float a_middle = middle(a), b_middle = middle(b), a_half = half(a), b_half = half(b);
    // All that lies past an open end falls on its last voxel.
    const Float least_z = splat(low_[kZ] < 0 ? float(first_[kZ]) : -1e9f);
    const Float most_z = splat(high_[kZ] > kMaxSide ? float(last_[kZ]) : 1e9f);
    const int first = first_[axis], last = last_[axis];
    const auto to_middle = [&](int along) {
      return kBytes / 2 * (last_[along] - first_[along] + 2) * kCellStrides[along];
    };
    const int origin = to_middle(a) + to_middle(b) + kBytes * (1 - first) * kCellStrides[axis];
    BrickScratch& scratch = scratch_;
    for (int step = 0; step < count; ++step) {
      Spreader::Sample sample = spreader.sample(start + step);
      if constexpr (b == kZ) sample.b = clamp(sample.b, least_z, most_z);
      const Float beyond = max(abs(sample.a - a_middle) - a_half, abs(sample.b - b_middle) - b_half);
      const Float low_a = whole_part(sample.a), low_b = whole_part(sample.b);
      sample.a -= low_a, sample.b -= low_b;
      Float amounts[4];
      spreader.amounts(sample, amounts);
      transpose_quads(amounts);
      DRRSIM_UNROLL
      for (int row = 0; row < 4; ++row) scratch.amounts[step][row] = amounts[row];
      const Int across = truncate(fma(low_a - a_middle, splat(float(kBytes * kCellStrides[a])),
                                      (low_b - b_middle) * float(kBytes * kCellStrides[b])));
      const int plane = origin + kBytes * clamp(start + step, first, last) * kCellStrides[axis];
      scratch.places[step] = beyond < 0.0f ? across + plane : splat(kBytes * (kSpareCell + step));
    }
  }

  // Ray by ray, since neighbouring rays often share a cell, and would wait for each other's stores.
  DRRSIM_INLINE void add(uint32 lanes, int count) {
    char* const cells = reinterpret_cast<char*>(scratch_.cells);
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      const Quad* amount = reinterpret_cast<const Quad*>(scratch_.amounts[0] + lane % 4) + lane / 4;
      const uint32* place = reinterpret_cast<const uint32*>(scratch_.places) + lane;
      _Pragma("GCC unroll 4") for (int step = 0; step < count; ++step) *
          reinterpret_cast<Quad*>(cells + place[step * kLanes]) += amount[step * kLanes];
    }
  }

  const BrickArguments& arguments_;
  const Grid& grid_;
  BrickScratch& scratch_;
  int first_[3], last_[3];  // Its own voxels.
  float low_[3], high_[3];  // Samples between these add to them.
  bool is_clear_ = false;
};

inline void backproject_brick(const BrickArguments& arguments, int index, BrickScratch& scratch) {
  Brick brick(arguments, index, scratch);
  const bool has_x = brick.gather_rays<kX>();
  if (has_x) brick.write<kX>(false);
  const bool has_y = brick.gather_rays<kY>();
  if (has_y) brick.write<kY>(has_x);
  const bool has_z = brick.gather_rays<kZ>();
  if (has_z) brick.write<kZ>(has_x || has_y);
  if (!has_x && !has_y && !has_z) brick.write<kZ, false>(false);
}

}  // namespace drrsim::DRRSIM_TARGET
