// Conversions between storage types and the types they are computed in.
#pragma once

#include "common/intrinsics.cuh"

namespace cukern {

// Rounds to nearest, ties to even, where no instruction does. Float8 has no infinity and saturates.
template <class T>
__device__ uint32 round_in_software(float x) {
  constexpr int kMantissa = kSame<T, Half> ? 10 : kSame<T, BFloat16> ? 7 : 3;
  constexpr int kWidth = 8 * sizeof(T);
  constexpr int kBias = (1 << (kWidth - kMantissa - 2)) - 1;
  constexpr uint32 kNaN = (1u << (kWidth - 1)) - 1;
  constexpr uint32 kLargest = kSame<T, Float8> ? kNaN - 1 : kNaN >> kMantissa << kMantissa;

  const uint32 magnitude = magnitude_bits(x);
  if (magnitude > 0x7f800000u) return kNaN;
  const int exponent = larger(int(magnitude >> 23), 1);
  const uint32 significand = magnitude - ((exponent - 1) << 23);
  const int rebased = exponent - 127 + kBias;
  const int dropped = smaller(23 - kMantissa + larger(1 - rebased, 0), 25);
  const uint32 tie = (significand >> dropped) & 1;
  const uint32 kept = (significand + (1u << (dropped - 1)) - 1 + tie) >> dropped;
  const uint32 sign = bit_cast<uint32>(x) >> 31 << (kWidth - 1);
  return sign | smaller((larger(rebased - 1, 0) << kMantissa) + kept, kLargest);
}

// The bits of two neighbouring minifloats.
template <class T>
__device__ uint32 round_pair(float low, float high) {
  if constexpr (kRoundsPairs<T>) {
    return round_pair_in_hardware<T>(low, high);
  } else {
    return round_in_software<T>(low) | round_in_software<T>(high) << (8 * sizeof(T));
  }
}

// The value that `bits` store as a `T`.
template <class T>
__device__ Compute<T> decode(Bits<T> bits) {
  if constexpr (kSame<T, Half>) {
    return half_to_float(bits);
  } else if constexpr (kSame<T, BFloat16>) {
    return bit_cast<float>(uint32(bits) << 16);
  } else if constexpr (kSame<T, bool>) {
    return bits != 0;
  } else {
    return bit_cast<T>(bits);
  }
}

template <class T>
__device__ Bits<T> encode(Compute<T> x) {
  if constexpr (kMinifloat<T>) {
    return Bits<T>(round_pair<T>(x, 0.0f));
  } else {
    return bit_cast<Bits<T>>(x);
  }
}

// NumPy's truth: NaN and subnormals are nonzero, -0.0 is not.
template <class T>
__device__ bool is_nonzero(T x) {
  if constexpr (kFloat<T>) {
    return magnitude_bits(x) != 0;
  } else {
    return x != 0;
  }
}

template <class T>
__device__ bool is_nonzero(Complex<T> z) {
  return (magnitude_bits(z.real) | magnitude_bits(z.imag)) != 0;
}

// `x` as a value of dtype `T`, not yet rounded if that is a minifloat.
template <class T, class From>
__device__ Compute<T> convert(From x) {
  if constexpr (kSame<T, bool>) {
    return is_nonzero(x);
  } else if constexpr (kSame<Compute<T>, float> && kSame<From, double>) {
    return ieee::to_float(x);
  } else if constexpr (kSame<T, double> && kSame<From, float>) {
    return ieee::to_double(x);
  } else {
    return Compute<T>(x);
  }
}

// The value that `x` has once stored as a `T`.
template <class T>
__device__ Compute<T> rounded(Compute<T> x) {
  return decode<T>(encode<T>(x));
}

}  // namespace cukern
