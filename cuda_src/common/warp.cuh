// Exchanges among the lanes of a warp. Every lane must take part.
#pragma once

#include "common/intrinsics.cuh"

namespace cukern {

constexpr int kWarpSize = 32;
constexpr uint32 kWholeWarp = 0xffffffffu;

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_index() { return threadIdx.x / kWarpSize; }
__device__ inline int warp_count() { return blockDim.x / kWarpSize; }

template <class T, class Shuffle>
__device__ T shuffle_words(const T& value, Shuffle shuffle) {
  auto words = bit_cast<Array<uint32, sizeof(T) / 4>>(value);
#pragma unroll
  for (uint32& word : words.item) word = shuffle(word);
  return bit_cast<T>(words);
}

template <class T>
__device__ T from_lane(const T& value, int lane) {
  return shuffle_words(value, [=](uint32 word) { return __shfl_sync(kWholeWarp, word, lane); });
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Largest {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return larger(a, b);
  }
};

// Combines the values of `kMembers` lanes that lie `kSpacing` apart. All of them get the same bits.
template <int kMembers, int kSpacing = 1, class T, class Combine>
__device__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int step = kSpacing; step < kMembers * kSpacing; step *= 2) {
    const auto partner = [=](uint32 word) { return __shfl_xor_sync(kWholeWarp, word, step); };
    value = combine(value, shuffle_words(value, partner));
  }
  return value;
}

// The sum of this lane's value and all before it.
template <class T>
__device__ T warp_scan(T value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const auto earlier = [=](uint32 word) { return __shfl_up_sync(kWholeWarp, word, step); };
    const T addend = shuffle_words(value, earlier);
    if (lane_index() >= step) value += addend;
  }
  return value;
}

}  // namespace cukern
