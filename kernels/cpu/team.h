// What a team does together, when it is one thread's lanes. The functions mirror cuda/team.cuh.
#pragma once

#include "packet.h"

namespace drrsim::DRRSIM_TARGET {

DRRSIM_INLINE bool leads_team() { return true; }
DRRSIM_INLINE void wait_for_team() {}
DRRSIM_INLINE double square_root(double value) { return __builtin_sqrt(value); }

// Of one thread's lanes, which march together.
DRRSIM_INLINE int least_of_lanes(Int value, Mask active) { return int(least(to_float(value), active)); }

// Adds to totals that other threads add to as well.
DRRSIM_INLINE void add_to(int64* totals, Int index, Float amount, Mask active) {
  for_each_lane(active & (abs(amount) >= 1.0f) & (abs(amount) < 9e18f), [&](int lane) {
    __atomic_fetch_add(totals + index[lane], int64(amount[lane]), __ATOMIC_RELAXED);
  });
}

template <class Combine>
DRRSIM_INLINE float reduce_team(Float value, Combine combine) {
  return reduce(value, combine);
}

}  // namespace drrsim::DRRSIM_TARGET
