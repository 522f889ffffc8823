// The CUDA keywords and built-in functions that kernels use, for the host's C++ compiler. It
// includes no standard header, because parsing one takes longer than compiling a kernel.
#pragma once

#include "simulator/scheduler.h"

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

#define threadIdx (::cukern::simulator::current->thread_index)
#define blockIdx (::cukern::simulator::current->block_index)
#define blockDim (::cukern::simulator::current->block_size)
#define gridDim (::cukern::simulator::current->grid_size)

#define memcpy __builtin_memcpy

namespace cukern {

inline void __syncthreads() { simulator::sync_block(); }
inline void __syncwarp() { simulator::exchange(0); }

// One thread runs at a time.
inline void __threadfence() {}
inline unsigned long long atomicAdd(unsigned long long* sum, unsigned long long term) {
  return (*sum += term) - term;
}

inline unsigned __shfl_sync(unsigned, unsigned value, int lane) {
  return simulator::exchange(value)[lane & 31];
}

inline unsigned __shfl_xor_sync(unsigned mask, unsigned value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x ^ flip);
}

inline unsigned __shfl_up_sync(unsigned mask, unsigned value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 < distance ? 0 : distance));
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned* votes = simulator::exchange(vote);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= votes[lane] << lane;
  return ballot;
}

inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(unsigned x) { return x == 0 ? 32 : __builtin_clz(x); }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) >> (shift & 31);
}

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) << (shift < 32 ? shift : 32) >> 32;
}

inline unsigned __umulhi(unsigned a, unsigned b) {
  return static_cast<unsigned long long>(a) * b >> 32;
}

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

#define CUKERN_MATH(name)                   \
  template <class... Rest>                  \
  float name(float x, Rest... rest) {       \
    return __builtin_##name##f(x, rest...); \
  }                                         \
  template <class... Rest>                  \
  double name(double x, Rest... rest) {     \
    return __builtin_##name(x, rest...);    \
  }
CUKERN_MATH(acos)
CUKERN_MATH(acosh)
CUKERN_MATH(asin)
CUKERN_MATH(asinh)
CUKERN_MATH(atan)
CUKERN_MATH(atan2)
CUKERN_MATH(atanh)
CUKERN_MATH(cbrt)
CUKERN_MATH(ceil)
CUKERN_MATH(copysign)
CUKERN_MATH(cos)
CUKERN_MATH(cosh)
CUKERN_MATH(exp)
CUKERN_MATH(exp2)
CUKERN_MATH(expm1)
CUKERN_MATH(fabs)
CUKERN_MATH(floor)
CUKERN_MATH(fma)
CUKERN_MATH(fmax)
CUKERN_MATH(fmin)
CUKERN_MATH(fmod)
CUKERN_MATH(hypot)
CUKERN_MATH(log)
CUKERN_MATH(log10)
CUKERN_MATH(log1p)
CUKERN_MATH(log2)
CUKERN_MATH(pow)
CUKERN_MATH(rint)
CUKERN_MATH(sin)
CUKERN_MATH(sinh)
CUKERN_MATH(sqrt)
CUKERN_MATH(tan)
CUKERN_MATH(tanh)
CUKERN_MATH(trunc)
#undef CUKERN_MATH

inline double rsqrt(double x) { return 1 / sqrt(x); }

}  // namespace cukern
