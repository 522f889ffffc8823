// common/intrinsics.cuh on the CPU.
#pragma once

#include "common/types.cuh"

namespace cukern {

inline void await_previous_kernel() {}

// Each cluster finds its shared memory full of NaNs.
template <class T>
T& shared_of_block(uint32 rank) {
  static T instances[simulator::kMostClusterBlocks];
  static uint64 serials[simulator::kMostClusterBlocks];
  if (serials[rank] != simulator::current->cluster_serial) {
    serials[rank] = simulator::current->cluster_serial;
    __builtin_memset(&instances[rank], 0xff, sizeof(T));
  }
  return instances[rank];
}

template <class T>
T& shared() {
  return shared_of_block<T>(simulator::current->cluster_rank);
}

inline char* dynamic_shared() { return simulator::current->dynamic_shared; }

template <class T, class Pointee>
T* aligned_as(Pointee* pointer) {
  if (reinterpret_cast<uint64>(pointer) % sizeof(T) != 0) simulator::fail("misaligned access");
  return reinterpret_cast<T*>(pointer);
}

template <class Chunk, bool kStreamed = false>
Chunk load_if(bool wanted, const void* from) {
  return wanted ? *aligned_as<const Chunk>(from) : Chunk{};
}

template <class Chunk>
void store_if(bool wanted, void* to, Chunk chunk) {
  if (wanted) *aligned_as<Chunk>(to) = chunk;
}

template <class Chunk>
void store_streamed(void* to, Chunk chunk) {
  store_if(true, to, chunk);
}

inline Index sealed(Index offset) { return offset; }
inline void prefetch_if(bool, const void*) {}
inline void settle(uint32&) {}
inline void forget(uint32&) {}

using simulator::cluster_arrive;
using simulator::cluster_wait;

inline simulator::Barrier& as_barrier(uint64& barrier) {
  return reinterpret_cast<simulator::Barrier&>(barrier);
}

// `arrived` counts the bytes outstanding, and is zero only once all that were expected have come.
inline void count_bytes(simulator::Barrier& barrier, int bytes) {
  barrier.arrived += bytes;
  barrier.generation += barrier.arrived == 0;
}

inline void mbarrier_init(uint64& barrier) { barrier = 0; }
inline void mbarrier_expect(uint64& barrier, uint32 bytes) {
  count_bytes(as_barrier(barrier), bytes);
}

inline void mbarrier_wait(uint64& barrier) {
  if (as_barrier(barrier).generation == 0) simulator::wait(as_barrier(barrier), 0);
}

template <class T>
void post_to_block(uint32 rank, uint32& word, uint32 value, uint64& barrier) {
  const auto distance =
      reinterpret_cast<char*>(&shared_of_block<T>(rank)) - reinterpret_cast<char*>(&shared<T>());
  (&word)[distance / 4] = value;
  count_bytes(as_barrier((&barrier)[distance / 8]), -4);
}

namespace ieee {

inline float add(float a, float b) { return a + b; }
inline float subtract(float a, float b) { return a - b; }
inline float multiply(float a, float b) { return a * b; }
inline float divide(float a, float b) { return a / b; }
inline float multiply_add(float a, float b, float c) { return fma(a, b, c); }
inline bool less(float a, float b) { return a < b; }
inline bool less_equal(float a, float b) { return a <= b; }
inline bool equal(float a, float b) { return a == b; }
inline float to_float(double x) { return x; }
inline double to_double(float x) { return x; }

}  // namespace ieee

namespace approx {

inline float flushed(float x) { return fabs(x) < 0x1p-126f ? copysign(0.0f, x) : x; }
inline float exp2(float x) { return flushed(__builtin_exp2f(x)); }
inline float reciprocal(float x) { return flushed(1 / flushed(x)); }
inline double reciprocal(double x) { return bit_cast<double>(bit_cast<uint64>(1 / x) >> 32 << 32); }
inline float rsqrt(float x) { return 1 / sqrt(flushed(x)); }

}  // namespace approx

inline float half_to_float(uint16 bits) {
  const uint32 magnitude = (bits & 0x7fffu) << 13;
  const float value = magnitude >= 0x7c00u << 13 ? bit_cast<float>(magnitude | 0x7f800000u)
                                                 : bit_cast<float>(magnitude) * 0x1p112f;
  return bits >> 15 ? -value : value;
}

template <class T>
constexpr bool kRoundsPairs = false;

template <class T>
uint32 round_pair_in_hardware(float low, float high);

}  // namespace cukern
