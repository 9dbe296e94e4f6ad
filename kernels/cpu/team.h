// What a team does together, when it is one thread's lanes. The functions mirror cuda/team.cuh.
#pragma once

#include "packet.h"

namespace drrsim::DRRSIM_TARGET {

DRRSIM_INLINE bool leads_team() { return true; }
DRRSIM_INLINE void wait_for_team() {}
DRRSIM_INLINE double square_root(double value) { return __builtin_sqrt(value); }

// Of one thread's lanes, which march together.
DRRSIM_INLINE int least_of_lanes(Int value, Mask active) { return int(least(to_float(value), active)); }

// Adds to totals that other threads add to as well. That is slow, so neighbours with one index go together.
DRRSIM_INLINE void add_to(int64* totals, Int index, Float amount, Mask active) {
  uint32 lanes = lane_bits(active) & lane_bits(abs(amount) >= 1.0f) & lane_bits(abs(amount) < 9e18f);
  while (lanes) {
    const int own = index[__builtin_ctz(lanes)];
    uint64 sum = 0;
    for (uint32 same = lanes & lane_bits(index == own); same; same &= same - 1)
      sum += int64(amount[__builtin_ctz(same)]);
    __atomic_fetch_add(totals + own, int64(sum), __ATOMIC_RELAXED);
    lanes &= ~lane_bits(index == own);
  }
}

template <class Combine>
DRRSIM_INLINE float reduce_team(Float value, Combine combine) {
  return reduce(value, combine);
}

}  // namespace drrsim::DRRSIM_TARGET
