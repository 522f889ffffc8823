// Symmetric quantisation of rows to `Q`, which is int8 or Float8.
#pragma once

#include "ops/statistics.cuh"

namespace cukern {

template <class Q>
struct Quantiser {
  float scale;
  // `x / scale` is taken as `(x * boost) / divisor`, where the boost is a power of two that keeps
  // the reciprocal finite and the remainder exact.
  float boost, divisor, reciprocal;
  uint32 mask;  // 0 for a row whose scale is NaN.
};

template <class Q>
__device__ float scale_of(const Quantiser<Q>& row) {
  return row.scale;
}

template <class Q>
__device__ Compute<Q> quantise(const Quantiser<Q>& row, float x) {
  // The rounded quotient, by Markstein's correction: three instructions where division takes ten.
  const float dividend = ieee::multiply(x, row.boost);
  const float estimate = dividend * row.reciprocal;
  const float quotient = fma(-fma(estimate, row.divisor, -dividend), row.reciprocal, estimate);
  if constexpr (kSame<Q, Float8>) {
    return quotient;
  } else {
    // In a sum this large the last place is 1, so the addition rounds and the low bits hold the
    // integer. A conversion instruction would run at an eighth of the rate.
    return Q(bit_cast<uint32>(quotient + 0x1.8p23f) & row.mask);
  }
}

// The statistic that gives a row's `Quantiser`.
template <class Q>
struct Quantisation : Peak<float> {
  __device__ Quantiser<Q> finish(Partial peak_bits, bool) const {
    constexpr float kLargest = kSame<Q, Float8> ? 448 : 127;
    const float peak = bit_cast<float>(peak_bits);
    float scale = peak_bits == 0 ? 1 : ieee::divide(peak, kLargest);
    // A subnormal scale is coarse. Rounded down, it would take the peak out of range.
    if (scale < 0x1p-126f && ieee::less(ieee::multiply(scale, kLargest), peak)) {
      scale = bit_cast<float>(bit_cast<uint32>(scale) + 1);
    }
    const bool is_finite = peak < infinity<float>();
    if (!is_finite) scale = not_a_number<float>();
    const float boost = scale < 0x1p-64f ? 0x1p64f : 1;
    const float divisor = ieee::multiply(scale, boost);
    return {scale, boost, divisor, 1 / divisor, is_finite ? 0xffu : 0};
  }
};

}  // namespace cukern
