// A warp's copies between shared memory and a contiguous span of global memory at any address.
#pragma once

#include "common/memory.cuh"

namespace cukern {

// The buffer holds `kMost` elements and 16 bytes more, and is aligned to 16 bytes.
template <class T, int kMost>
struct Staging {
  static constexpr int kLanes = 16 / sizeof(T);
  using Chunk = Pack<T, kLanes>;

  // Copies the chunks that hold the span, and returns where it now starts.
  __device__ static const T* copy_in(char* buffer, const T* from, int count) {
    constexpr int kRounds = (kMost / kLanes + kWarpSize) / kWarpSize;
    T* staged = reinterpret_cast<T*>(buffer);
    const int lead = misalignment(from, 16) / int(sizeof(T));
    const int end = count > 0 ? lead + count : 0;
    Chunk chunks[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      chunks[round] = load_pack<Access::kAligned, kLanes>(from - lead + start(round), 1,
                                                          start(round) < end ? kLanes : 0);
    }
    __syncwarp();  // The buffer's last use is over.
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (start(round) < end) store_aligned(staged + start(round), chunks[round], 0, kLanes);
    }
    __syncwarp();
    return staged + lead;
  }

  // Writes the buffer's first `count` elements: aligned chunks, and one element a lane at each end.
  __device__ static void copy_out(const char* buffer, T* to, int count) {
    constexpr int kRounds = (kMost / kLanes + kWarpSize - 1) / kWarpSize;
    const T* staged = reinterpret_cast<const T*>(buffer);
    const int head = smaller((kLanes - misalignment(to, 16) / int(sizeof(T))) % kLanes, count);
    const int tail = count - (count - head) % kLanes;
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int first = head + start(round);
      if (first < tail) {
        store_aligned(to + first, load_shifted<kLanes>(staged + first, 0, kLanes), 0, kLanes);
      }
    }
    const bool at_head = lane_index() < kWarpSize / 2;
    const int edge = (at_head ? 0 : tail) + lane_index() % (kWarpSize / 2);
    if (edge < (at_head ? head : count)) to[edge] = staged[edge];
  }

 private:
  __device__ static int start(int round) { return (round * kWarpSize + lane_index()) * kLanes; }
};

}  // namespace cukern
