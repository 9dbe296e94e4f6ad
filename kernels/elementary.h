// Elementary functions on lanes, as Chebyshev fits that are good to about 3e-7.
#pragma once

#include "lanes.h"

namespace drrsim::DRRSIM_TARGET {

// Coefficients run from the constant upwards. They are paired, which halves the chain of dependent steps.
template <class... Rest>
DRRSIM_INLINE Float polynomial(Float x, float constant, float linear, Rest... rest) {
  const Float pair = fma(splat(linear), x, splat(constant));
  if constexpr (sizeof...(rest) == 0) {
    return pair;
  } else if constexpr (sizeof...(rest) == 1) {
    return fma(splat(rest...), x * x, pair);
  } else {
    return fma(polynomial(x, rest...), x * x, pair);
  }
}

// e to the power of −x, for x ≥ 0.
DRRSIM_INLINE Float decay(Float x) {
  const Float halvings = min(x * 1.44269504f, splat(120.0f));
  const Float power = from_bits((126 - truncate(halvings)) << 23);
  return power * polynomial(1.0f - fraction(halvings), 0.999999898f, 0.69315449f, 0.240141818f, 0.0558603371f,
                            0.00894959042f, 0.00189375406f);
}

DRRSIM_INLINE Float logarithm(Float positive) {
  // Splits off a power of two so that the rest lies between √½ and √2.
  const Int exponent = (to_bits(positive) - 0x3f3504f3) >> 23;
  const Float excess = from_bits(to_bits(positive) - exponent * (1 << 23)) - 1.0f;
  const Float ratio = polynomial(excess, 0.999999968f, -0.500003751f, 0.33334606f, -0.24968907f, 0.199133479f,
                                 -0.172782061f, 0.161262479f, -0.0989535074f);
  return fma(to_float(exponent), splat(0.693147181f), excess * ratio);
}

// The sine and cosine of 2π · turns, for turns in −½ … ½.
DRRSIM_INLINE void sine_cosine(Float turns, Float& sine, Float& cosine) {
  const Float square = turns * turns;
  const Float half_sine =
      turns * polynomial(square, 3.14159264f, -5.16771008f, 2.55007739f, -0.598290411f, 0.0776559122f);
  const Float half_cosine =
      polynomial(square, 0.999999953f, -4.9347928f, 4.05841079f, -1.33187297f, 0.219682424f);
  sine = 2.0f * half_sine * half_cosine;
  cosine = fma(-2.0f * half_sine, half_sine, splat(1.0f));
}

}  // namespace drrsim::DRRSIM_TARGET
