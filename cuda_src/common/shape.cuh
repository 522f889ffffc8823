// Index arithmetic. Axes are listed innermost first, and strides count elements.
#pragma once

#include "common/types.cuh"

namespace cukern {

// Divides a non-negative Index by a multiplication and a shift. The host works out the constants.
struct Divisor {
  Index value, multiplier, shift;

  __device__ Index quotient(Index n) const {
    const Bits<Index> dividend = n;
    if constexpr (sizeof(Index) == 4) {
      return (__umulhi(dividend, multiplier) + dividend) >> shift;
    } else {
      return (__umul64hi(dividend, multiplier) + dividend) >> shift;
    }
  }

  __device__ Index remainder(Index n) const { return n - quotient(n) * value; }
};

template <int kRank>
using Point = Array<Index, kRank>;

template <int kRank>
struct Shape {
  Index size;
  Divisor extent[kRank];

  __device__ Point<kRank> unravel(Index flat) const {
    Point<kRank> point;
#pragma unroll
    for (int axis = 0; axis < kRank - 1; ++axis) {
      point[axis] = extent[axis].remainder(flat);
      flat = extent[axis].quotient(flat);
    }
    point[kRank - 1] = flat;
    return point;
  }
};

template <int kRank>
__device__ Index dot(const Point<kRank>& point, const Point<kRank>& strides) {
  Index offset = 0;
#pragma unroll
  for (int axis = 0; axis < kRank; ++axis) offset += point[axis] * strides[axis];
  return offset;
}

}  // namespace cukern
