// Neighbouring rays land in a few short rows of each voxel plane. A window holds those rows in registers and
// picks each lane's voxels with permutes, which is several times faster than loading them lane by lane.
#pragma once

#include "../sampler.h"

namespace drrsim::DRRSIM_TARGET {

struct WindowShape {
  int rows, width;  // Voxels in a and in b.
};

// pick_pairs<rows, width>(corner, row_stride, place, low, high): `place` is row × width + column. Each lane
// of `low` gets the voxel there and the next in b; `high` gets the same from the next row.
#if DRRSIM_LANES == 16

// Cheapest first.
constexpr WindowShape kWindows[] = {{2, 32}, {4, 16}, {8, 8}, {4, 32}, {8, 16}, {16, 8}};

template <int width>
DRRSIM_INLINE __m512i load_rows(const uint16* first, int64 stride) {
  const auto row = [&](int index) { return first + index * stride; };
  if constexpr (width == 32) {
    return _mm512_loadu_si512(first);
  } else if constexpr (width == 16) {
    const auto half = [&](int index) {
      return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(row(index)));
    };
    return _mm512_inserti64x4(_mm512_castsi256_si512(half(0)), half(1), 1);
  } else {
    const auto quarter = [&](int index) {
      return _mm_loadu_si128(reinterpret_cast<const __m128i*>(row(index)));
    };
    __m512i rows = _mm512_castsi128_si512(quarter(0));
    rows = _mm512_mask_broadcast_i32x4(rows, 0x00f0, quarter(1));
    rows = _mm512_mask_broadcast_i32x4(rows, 0x0f00, quarter(2));
    return _mm512_mask_broadcast_i32x4(rows, 0xf000, quarter(3));
  }
}

template <int rows, int width>
DRRSIM_INLINE void pick_pairs(const uint16* corner, int64 row_stride, Int place, Int& low, Int& high) {
  constexpr int registers = rows * width / 32;
  __m512i table[registers];
  DRRSIM_UNROLL
  for (int index = 0; index < registers; ++index) {
    table[index] = load_rows<width>(corner + index * (32 / width) * row_stride, row_stride);
  }
  const auto pick = [&](UInt words) {
    const __m512i first = _mm512_permutex2var_epi16(table[0], Wide(words), table[1]);
    if constexpr (registers == 2) {
      return Int(first);
    } else {
      const __m512i second = _mm512_permutex2var_epi16(table[2], Wide(words), table[3]);
      return Int(
          _mm512_mask_blend_epi16(_mm512_test_epi16_mask(Wide(words), _mm512_set1_epi16(64)), first, second));
    }
  };
  const UInt twice =
      UInt(_mm512_shuffle_epi8(Wide(place), Wide((lane_index() & 3) * 0x04040404 + 0x01000100)));
  low = pick(twice + 0x10000);
  high = pick(twice + (0x10000 + width * 0x10001));
}

#elif DRRSIM_LANES == 8

constexpr WindowShape kWindows[] = {{2, 8}, {2, 16}, {4, 8}, {6, 8}};

template <int rows, int width>
DRRSIM_INLINE void pick_pairs(const uint16* corner, int64 row_stride, Int place, Int& low, Int& high) {
  // A byte shuffle reaches 8 voxels, and gives zero where its control byte has the top bit set.
  const Int first_byte = place + place;
  const Wide spread = Wide((lane_index() & 3) * 0x04040404);
  const Bytes bytes = Bytes(_mm256_shuffle_epi8(Wide(first_byte), spread)) + Bytes(splat(0x03020100));
  low = high = splat(0);
  DRRSIM_UNROLL
  for (int row = 0; row + 1 < rows; ++row) {
    DRRSIM_UNROLL
    for (int column = 0; column < width; column += 8) {
      Wide control = Wide(bytes - uint8(2 * (row * width + column)));
      if constexpr (rows * width > 16) control = _mm256_adds_epu8(control, _mm256_set1_epi8(0x70));
      const auto pick = [&](int side) {
        const auto* piece = reinterpret_cast<const __m128i*>(corner + (row + side) * row_stride + column);
        return Int(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(piece)), control));
      };
      low |= pick(0);
      high |= pick(1);
    }
  }
}

#else

constexpr WindowShape kWindows[] = {{2, 8}};

template <int rows, int width>
DRRSIM_INLINE void pick_pairs(const uint16* corner, int64 row_stride, Int place, Int& low, Int& high) {
  low = gather_words(corner, place & 7);
  high = gather_words(corner + row_stride, place & 7);
}

#endif

constexpr int kWindowCount = sizeof kWindows / sizeof *kWindows;

}  // namespace drrsim::DRRSIM_TARGET
