// Arithmetic with NumPy's results. Like every operation, each takes the dtype `T` of its operands.
#pragma once

#include "common/convert.cuh"
#include "common/ieee.cuh"

namespace cukern {

// Integers wrap around, which C++ promises only of unsigned types that are not promoted.
template <class T>
using Wrapping = Unsigned<larger(int(sizeof(T)), 4)>;

template <class T>
__device__ Compute<T> add(Compute<T> a, Compute<T> b) {
  if constexpr (kFloat<T>) {
    return ieee::add(a, b);
  } else {
    return T(Wrapping<T>(a) + Wrapping<T>(b));
  }
}

template <class T>
__device__ Compute<T> multiply(Compute<T> a, Compute<T> b) {
  if constexpr (kFloat<T>) {
    return ieee::multiply(a, b);
  } else {
    return T(Wrapping<T>(a) * Wrapping<T>(b));
  }
}

template <class T>
__device__ Compute<T> multiply_add(Compute<T> a, Compute<T> b, Compute<T> c) {
  return ieee::multiply_add(a, b, c);
}

}  // namespace cukern
