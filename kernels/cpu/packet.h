// A packet is kLanes neighbouring rays. Its footprint says which voxels they can touch on each plane.
#pragma once

#include "../march.h"

namespace drrsim::DRRSIM_TARGET {

constexpr int kTilePixels = 4096;
constexpr int kTilePackets = kTilePixels / kLanes;

struct TileShape {
  int rows, columns;
};

// A packet's sums for each class. Only those of the classes that it has met mean anything. Neighbouring
// packets meet the same classes, so a tile keeps its sums class by class.
struct ClassSums {
  uint64 met[kClassSlots / 64];
  Float* integrals;  // Both are [kClassSlots][kTilePackets], from this packet's on.
  uint16* halves;    // A bit for each lane that has reached one half.

  DRRSIM_INLINE void clear() { __builtin_memset(met, 0, sizeof met); }
  DRRSIM_INLINE bool has_met(uint32 slot) const { return met[slot >> 6] >> (slot & 63) & 1; }

  DRRSIM_INLINE void add(Int own, Float integral, Mask reaches_half) {
    const uint32 reached = lane_bits(reaches_half);
    for (uint32 left = lane_bits(own != 0); left;) {
      const uint32 slot = own[__builtin_ctz(left)], lanes = lane_bits(own == int(slot));
      // A branch on this would often be mispredicted.
      const int kept = -int(has_met(slot));
      met[slot >> 6] |= uint64(1) << (slot & 63);
      const Float before = from_bits(to_bits(integrals[slot * kTilePackets]) & kept);
      integrals[slot * kTilePackets] = own == int(slot) ? before + integral : before;
      halves[slot * kTilePackets] = (halves[slot * kTilePackets] & kept) | (reached & lanes);
      left &= ~lanes;
    }
  }
};

struct Packet {
  Ray ray;
  Sums sums;
  Float mm_taper;  // Of a bent ray's segment.
  ClassSums* classes;
  int top, left;
  Slopes slopes;
};

template <class Combine>
DRRSIM_INLINE float reduce(Float value, Combine combine) {
  DRRSIM_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, by_lane<Float>([&](int lane) { return value[lane ^ distance]; }));
  }
  return value[0];
}

DRRSIM_INLINE float least(Float value, Mask active) {
  return reduce(active ? value : splat(1e30f), [](Float a, Float b) { return min(a, b); });
}
DRRSIM_INLINE float most(Float value, Mask active) { return -least(-value, active); }

// On the plane at any depth, the rays read `voxels` voxels, from floor(at_zero + slope · depth) upwards.
struct Band {
  float at_zero, slope;
  int voxels;
};

// A band in each lane.
struct Bands {
  Float at_zero, slope;
  Int voxels;

  DRRSIM_INLINE Band operator[](int lane) const { return {at_zero[lane], slope[lane], voxels[lane]}; }
};

// Between two depths, straight rays stay within the chords that join their extremes there.
DRRSIM_INLINE Bands bands_from(Float low_start, Float low_end, Float extent, float from, float to) {
  constexpr float rounding = 0.02f;
  const Float low_slope = (low_end - low_start) * (1 / (to - from));
  return {low_start - rounding - from * low_slope, low_slope,
          truncate(min(extent + 2 * rounding, splat(1e6f))) + 3};
}

DRRSIM_INLINE Band band_of(Float at_zero, Float slope, Mask active, float from, float to) {
  // In a gantry view, the rays of one detector column coincide in a. The band is then that very line.
  const int lane = __builtin_ctz(lane_bits(active));
  if (!any(active & ((at_zero != at_zero[lane]) | (slope != slope[lane]))))
    return {at_zero[lane], slope[lane], 2};
  const Float start = fma(splat(from), slope, at_zero), end = fma(splat(to), slope, at_zero);
  const float low_start = least(start, active), low_end = least(end, active);
  const float extent = most(max(start - low_start, end - low_end), active);
  return bands_from(splat(low_start), splat(low_end), splat(extent), from, to)[0];
}

// Of those rays in a packet that follow one axis.
struct Footprint {
  int first_plane = 1, last_plane = 0;
  Band a, b;
  bool is_trimmed;

  DRRSIM_INLINE bool is_empty() const { return first_plane > last_plane; }
};

DRRSIM_INLINE Footprint footprint_on(const Ray& ray, Mask active, int first, int last) {
  // Taps reach up to one plane further.
  const float from = float(first - 1), to = float(last + 1);
  return {first, last, band_of(ray.a_at_zero, ray.a_slope, active, from, to),
          band_of(ray.b_at_zero, ray.b_slope, active, from, to),
          any(active & ends_inside(ray, splat(first), splat(last)))};
}

DRRSIM_INLINE Footprint footprint_of(const Ray& ray, int axis) {
  const Mask active = ray.axis == axis;
  if (!any(active)) return {};
  return footprint_on(ray, active, int(least(to_float(ray.first_plane), active)),
                      int(most(to_float(ray.last_plane), active)));
}

// Marches the packet's rays that follow `axis`, and leaves the others as they are.
template <Rule rule, bool trimmed, bool keeps_moment = true, class Sampler>
DRRSIM_INLINE void march_packet(Packet& packet, int axis, const Sampler& sampler, Tap tap, int first,
                                int last) {
  Sums sums = packet.sums;
  const Mask active = packet.ray.axis == axis;
  Slopes slopes = packet.slopes;
  march<rule, trimmed>(packet.ray, sampler, tap, first, last, sums,
                       ClassMarch<ClassSums>{packet.classes, active, packet.mm_taper}, &slopes);
  if constexpr (rule == Rule::classes) return;
  if constexpr (rule == Rule::slopes) packet.slopes.take(slopes, active);
  packet.sums.integral = active ? sums.integral : packet.sums.integral;
  if constexpr (keeps_moment) packet.sums.moment = sums.moment;
  if constexpr (rule == Rule::target) packet.sums.peak = active ? sums.peak : packet.sums.peak;
}

}  // namespace drrsim::DRRSIM_TARGET
