// Counter-based random numbers: Philox 4×32-10 (Salmon, Moraes, Dror and Shaw, 2011).
#pragma once

#include "elementary.h"

namespace drrsim::DRRSIM_TARGET {

struct RandomWords {
  UInt word[4];
};

// The counter is (item, stream, image's low word, image's high word), and the key is the seed.
DRRSIM_INLINE RandomWords philox(uint64 seed, uint64 image, uint32 stream, UInt item) {
  RandomWords state{{item, splat(stream), splat(uint32(image)), splat(uint32(image >> 32))}};
  uint32 low_key = uint32(seed), high_key = uint32(seed >> 32);
  DRRSIM_UNROLL
  for (int round = 0; round < 10; ++round, low_key += 0x9E3779B9u, high_key += 0xBB67AE85u) {
    UInt high_0, low_0, high_2, low_2;
    multiply_wide(state.word[0], 0xD2511F53u, high_0, low_0);
    multiply_wide(state.word[2], 0xCD9E8D57u, high_2, low_2);
    state = {{high_2 ^ state.word[1] ^ low_key, low_2, high_0 ^ state.word[3] ^ high_key, low_0}};
  }
  return state;
}

// In [0, 1), from the word's top 24 bits.
DRRSIM_INLINE Float uniform(UInt word) { return to_float(Int(word >> 8)) * 0x1p-24f; }

DRRSIM_INLINE Float uniform(UInt word, Interval range) {
  return lerp(splat(range.low), splat(range.high), uniform(word));
}

// Two independent standard normals, by Box and Muller's method.
DRRSIM_INLINE void normal_pair(UInt radius_word, UInt angle_word, Float& first, Float& second) {
  const Float radius = sqrt(max(-2.0f * logarithm(1.0f - uniform(radius_word)), splat(0.0f)));
  sine_cosine(uniform(angle_word) - 0.5f, second, first);
  first *= radius;
  second *= radius;
}

}  // namespace drrsim::DRRSIM_TARGET
