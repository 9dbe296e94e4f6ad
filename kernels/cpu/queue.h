// Marches packets through their windows, a few turns after they are handed in.
#pragma once

#include "window.h"

namespace drrsim::DRRSIM_TARGET {

template <Rule rule, int window, bool touches_border>
void march_window(int axis, const Planes& planes, const Placement& placement, const Placement& upcoming) {
  constexpr WindowShape shape = kWindows[window];
  constexpr bool may_be_bent = shape.rows >= kLeastBentRows;
  const auto march_one = [&](int index, bool prefetches) DRRSIM_INLINE_LAMBDA {
    const WindowSampler<shape.rows, shape.width, touches_border> sampler{planes, placement, upcoming,
                                                                         prefetches};
    march_packet<rule, false, may_be_bent>(placement.packets[index], axis, sampler, placement.tap,
                                           placement.first, placement.last);
  };
  march_one(0, true);
  if constexpr (may_be_bent && kSharesWindows) {
    for (int index = 1; index < placement.count; ++index) march_one(index, false);
  }
}

// Holds packets back for a few turns, so that their windows can be fetched while earlier ones are marched.
template <Rule rule>
class WindowQueue {
 public:
  // Finish all before `planes` changes.
  DRRSIM_INLINE WindowQueue(int axis, const Planes& planes) : axis_(axis), planes_(planes) {}

  DRRSIM_INLINE void push(Packet* packets, int count, const Footprint& footprint, int window, Tap tap) {
    Placement& placement = ring_[pushed_++ % kLength];
    placement.packets = packets, placement.count = count, placement.tap = tap, placement.window = window;
    placement.first = footprint.first_plane, placement.last = footprint.last_plane;
    place_window(planes_, footprint, tap, placement);
    // Narrow windows are quick, so they need more turns to cover the latency of memory.
    while (pushed_ - marched_ > (kWindows[window].rows == 2 ? 16 : 8)) march_oldest();
  }

  // Stands for all that has been pushed so far.
  DRRSIM_INLINE int64 ticket() const { return pushed_; }

  DRRSIM_INLINE void finish(int64 ticket) {
    while (marched_ < ticket) march_oldest();
  }

 private:
  static constexpr uint64 kLength = 32;

  template <int window = 0>
  DRRSIM_INLINE void march_oldest() {
    const Placement& oldest = ring_[marched_ % kLength];
    if (oldest.window == window) {
      ++marched_;
      // The very latest placement may not have been worked out yet.
      const Placement& upcoming = ring_[max(pushed_ - 2, marched_ - 1) % kLength];
      (oldest.touches_border ? march_window<rule, window, true>
                             : march_window<rule, window, false>)(axis_, planes_, oldest, upcoming);
    } else if constexpr (window + 1 < kWindowCount) {
      march_oldest<window + 1>();
    }
  }

  Placement ring_[kLength];
  int64 pushed_ = 0, marched_ = 0;
  const int axis_;
  const Planes& planes_;
};

}  // namespace drrsim::DRRSIM_TARGET
