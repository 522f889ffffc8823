// Arithmetic and comparisons that see subnormals. intrinsics.cuh has the overloads for float, the
// only type that CuPy's flags affect.
#pragma once

#include "common/intrinsics.cuh"

namespace cukern::ieee {

__device__ inline double add(double a, double b) { return a + b; }
__device__ inline double subtract(double a, double b) { return a - b; }
__device__ inline double multiply(double a, double b) { return a * b; }
__device__ inline double divide(double a, double b) { return a / b; }
__device__ inline double multiply_add(double a, double b, double c) { return fma(a, b, c); }
__device__ inline bool less(double a, double b) { return a < b; }
__device__ inline bool less_equal(double a, double b) { return a <= b; }
__device__ inline bool equal(double a, double b) { return a == b; }

}  // namespace cukern::ieee
