// What only a GPU can do. simulator/intrinsics.h gives each name here a meaning on the CPU.
#pragma once

#include "common/types.cuh"

namespace cukern {

// ---- Launch

// Kernels are launched before their predecessor in the stream has finished (programmatic dependent
// launch), so every thread calls this before it touches global memory.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Memory

// The block's one instance of `T` in shared memory.
template <class T>
__device__ T& shared() {
  __shared__ T instance;
  return instance;
}

__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

// `pointer` as a `T*`. It must be aligned for `T`, which the simulator checks.
template <class T, class Pointee>
__device__ T* aligned_as(Pointee* pointer) {
  return reinterpret_cast<T*>(pointer);
}

// Accesses to global memory under a predicate. Given an `if`, the compiler would work the address
// out again inside each one, and could not start a load before the branch ahead of it.

// The `Chunk` at `from`, or zeros. 16 bytes that are `kStreamed` are the first to leave the caches.
template <class Chunk, bool kStreamed = false>
__device__ Chunk load_if(uint32 wanted, const void* from) {
  uint32 w[4] = {};
  if constexpr (sizeof(Chunk) == 16) {
#define CUKERN_LOAD(instruction)                                       \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p " instruction \
               " {%0, %1, %2, %3}, [%5]; }"                            \
               : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])        \
               : "r"(wanted), "l"(from))
    if constexpr (kStreamed) CUKERN_LOAD("ld.global.cs.v4.u32");
    if constexpr (!kStreamed) CUKERN_LOAD("ld.global.v4.u32");
#undef CUKERN_LOAD
    return {{w[0], w[1], w[2], w[3]}};
  } else if constexpr (sizeof(Chunk) == 8) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.v2.u32 {%0, %1}, [%3]; }"
                 : "+r"(w[0]), "+r"(w[1])
                 : "r"(wanted), "l"(from));
    return uint64(w[1]) << 32 | w[0];
  } else {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.u%3 %0, [%2]; }"
                 : "+r"(w[0])
                 : "r"(wanted), "l"(from), "n"(8 * sizeof(Chunk)));
    __builtin_assume(w[0] <= Chunk(-1));
    return w[0];
  }
}

template <class Chunk>
__device__ void store_if(uint32 wanted, void* to, Chunk chunk) {
  if constexpr (sizeof(Chunk) == 16) {
    const uint32* w = chunk.word;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            wanted),
        "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  } else if constexpr (sizeof(Chunk) == 8) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u64 [%1], %2; }" ::"r"(wanted),
                 "l"(to), "l"(chunk));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u%3 [%1], %2; }" ::"r"(wanted),
                 "l"(to), "r"(uint32(chunk)), "n"(8 * sizeof(Chunk)));
  }
}

// Stores what the kernel has no further use for, so that it is the first to leave the L2 cache.
template <class Chunk>
__device__ void store_streamed(void* to, Chunk chunk) {
  using Native = Choose<sizeof(Chunk) == 16, uint4, Chunk>;
  __stcs(static_cast<Native*>(to), bit_cast<Native>(chunk));
}

// Asks for the bytes at `pointer` to be brought into the L2 cache.
__device__ inline void prefetch_if(uint32 wanted, const void* pointer) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(wanted),
               "l"(pointer));
}

// Has `word` worked out here, instead of later and in each branch that uses it.
__device__ inline void settle(uint32& word) { asm volatile("" : "+r"(word)); }

// `offset`, with its making hidden. The compiler would widen each term of a sum to 64 bits.
__device__ inline int sealed(int offset) {
  asm("" : "+r"(offset));
  return offset;
}
__device__ inline int64 sealed(int64 offset) { return offset; }

// Makes the compiler forget what it knows of `word`. An empty asm would not fool the assembler,
// so this adds a zero that neither can foresee: every grid is one-dimensional.
__device__ inline void forget(uint32& word) {
  asm volatile("{ .reg .u32 zero; mov.u32 zero, %%ctaid.y; add.u32 %0, %0, zero; }" : "+r"(word));
}

// ---- Clusters (sm_90 and later)

__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

template <class T>
__device__ uint32 shared_address(const T& place) {
  return __cvta_generic_to_shared(&place);
}

// An mbarrier's phase ends when it has been told how many bytes to expect, and they have all come.
__device__ inline void mbarrier_init(uint64& barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                   shared_address(barrier))
               : "memory");
}

__device__ inline void mbarrier_expect(uint64& barrier, uint32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Waits for the end of the first phase.
__device__ inline void mbarrier_wait(uint64& barrier) {
  for (uint32 ended = 0; !ended;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(shared_address(barrier))
        : "memory");
  }
}

// Sets the `word` of block `rank`, and counts it on that block's `barrier`. Both are in
// `shared<T>()`.
template <class T>
__device__ void post_to_block(uint32 rank, uint32& word, uint32 value, uint64& barrier) {
  asm volatile(
      "{ .reg .u32 word, barrier;"
      "mapa.shared::cluster.u32 word, %1, %0; mapa.shared::cluster.u32 barrier, %2, %0;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [word], %3, [barrier]; }" ::"r"(
          rank),
      "r"(shared_address(word)), "r"(shared_address(barrier)), "r"(value)
      : "memory");
}

// ---- Float arithmetic that keeps subnormals. CuPy compiles with -ftz=true, but leaves PTX alone.

namespace ieee {

__device__ inline float add(float a, float b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float subtract(float a, float b) {
  asm("sub.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float multiply(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float divide(float a, float b) {
  asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float multiply_add(float a, float b, float c) {
  asm("fma.rn.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

#define CUKERN_COMPARISON(name, instruction)                                 \
  __device__ inline bool name(float a, float b) {                            \
    uint32 holds;                                                            \
    asm("{ .reg .pred p; " instruction " p, %1, %2; selp.u32 %0, 1, 0, p; }" \
        : "=r"(holds)                                                        \
        : "f"(a), "f"(b));                                                   \
    return holds;                                                            \
  }
CUKERN_COMPARISON(less, "setp.lt.f32")
CUKERN_COMPARISON(less_equal, "setp.le.f32")
CUKERN_COMPARISON(equal, "setp.eq.f32")
#undef CUKERN_COMPARISON

__device__ inline float to_float(double x) {
  float rounded;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(rounded) : "d"(x));
  return rounded;
}

__device__ inline double to_double(float x) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(x));
  return wide;
}

}  // namespace ieee

// ---- One instruction of the special-function unit each: within 2 ulp, subnormals flushed.

namespace approx {

#define CUKERN_SPECIAL_FUNCTION(name, instruction) \
  __device__ inline float name(float x) {          \
    asm(instruction " %0, %0;" : "+f"(x));         \
    return x;                                      \
  }
CUKERN_SPECIAL_FUNCTION(exp2, "ex2.approx.ftz.f32")
CUKERN_SPECIAL_FUNCTION(reciprocal, "rcp.approx.ftz.f32")
CUKERN_SPECIAL_FUNCTION(rsqrt, "rsqrt.approx.ftz.f32")
#undef CUKERN_SPECIAL_FUNCTION

// Good to about 20 bits.
__device__ inline double reciprocal(double x) {
  asm("rcp.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}

}  // namespace approx

// ---- Minifloats

__device__ inline float half_to_float(uint16 bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

// Whether one instruction rounds two floats to `T`.
template <class T>
constexpr bool kRoundsPairs = __CUDA_ARCH__ >= (kSame<T, Float8> ? 890 : 800) || kSame<T, Half>;

template <class T>
__device__ Unsigned<2 * sizeof(T)> round_pair_in_hardware(float low, float high) {
  Unsigned<2 * sizeof(T)> pair;
  if constexpr (kSame<T, Float8>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  } else if constexpr (kSame<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else if constexpr (__CUDA_ARCH__ >= 800) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
  }
  return pair;
}

}  // namespace cukern
