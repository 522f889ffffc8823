// Bitwise operations with NumPy's results, for bool and the integer types.
#pragma once

#include "common/types.cuh"

namespace cukern {

template <class T>
__device__ T bitwise_and(T a, T b) {
  return a & b;
}

template <class T>
__device__ T bitwise_or(T a, T b) {
  return a | b;
}

template <class T>
__device__ T bitwise_xor(T a, T b) {
  return a ^ b;
}

template <class T>
__device__ T invert(T x) {
  if constexpr (kSame<T, bool>) {
    return !x;
  } else {
    return ~x;
  }
}

// A negative count, like one past the width, shifts every bit out.
template <class T>
__device__ bool shifts_all_out(T count) {
  return Bits<T>(count) >= 8 * sizeof(T);
}

template <class T>
__device__ T left_shift(T x, T count) {
  return shifts_all_out(count) ? 0 : T(Bits<T>(x) << count);
}

template <class T>
__device__ T right_shift(T x, T count) {
  return shifts_all_out(count) ? T(x >> (8 * sizeof(T) - 1) >> 1) : T(x >> count);
}

// The set bits of |x|.
template <class T>
__device__ uint8 bitwise_count(T x) {
  const Bits<T> magnitude = x > 0 ? Bits<T>(x) : Bits<T>(0) - Bits<T>(x);
  return sizeof(T) == 8 ? __popcll(magnitude) : __popc(uint32(magnitude));
}

}  // namespace cukern
