// A warp's copies between shared memory and a contiguous span of global memory at any address.
#pragma once

#include "common/memory.cuh"

namespace cukern {

// Threads take the span in packs of `kLanes`, of which it has at most `kPacks` for each.
//
// Requires  `buffer` is aligned to 16 bytes, and has 16 more than those packs take.
template <class T, int kLanes, int kPacks>
class Staging {
  static constexpr int kChunkLanes = 16 / sizeof(T);
  static constexpr int kChunks = (kWarpSize * kPacks * kLanes + kChunkLanes - 1) / kChunkLanes;
  using Chunk = Pack<T, kChunkLanes>;

 public:
  // A thread's packs start at `first` in the span.
  __device__ Staging(char* buffer, const T* span, int size, int first)
      : buffer_(reinterpret_cast<T*>(buffer)),
        size_(size),
        // Single elements can lie as they do in global memory, so that no chunk needs shifting.
        lead_(kLanes == 1 ? misalignment(span, 16) / int(sizeof(T)) : 0),
        own_(buffer_) {
    uint32 offset = lead_ + first;
    settle(offset);
    own_ += offset;
    __syncwarp();  // The buffer's last use is over.
  }

  __device__ void copy_in(const T* span) const {
    static_assert(kLanes == 1);
    constexpr int kRounds = kChunks / kWarpSize + 1;
    const int end = size_ > 0 ? lead_ + size_ : 0;
    const T* from = span - lead_ + lane_index() * kChunkLanes;
    Bits128 chunks[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      chunks[round] = load_if<Bits128>(start(round) < end, from + round * kWarpSize * kChunkLanes);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (start(round) < end) *aligned_as<Bits128>(buffer_ + start(round)) = chunks[round];
    }
    __syncwarp();
  }

  // The thread's pack that lies `step` elements after its first.
  __device__ Pack<T, kLanes> read(int step) const { return read_shared<kLanes>(own_ + step); }

  __device__ void write(int step, const Pack<T, kLanes>& pack) const {
    write_shared(own_ + step, pack);
  }

  // Writes aligned chunks, and at each end an element to a lane.
  __device__ void copy_out(T* span) const {
    const int head = smaller(elements_to_boundary<16>(span), size_);
    const int tail = size_ - uint32(size_ - head) % kChunkLanes;
    const T* staged = buffer_ + lead_;
    const int first = head + lane_index() * kChunkLanes;
    __syncwarp();
    if constexpr (kLanes == 1) {
#pragma unroll
      for (int step = 0; step < kChunks * kChunkLanes; step += kWarpSize * kChunkLanes) {
        if (first + step < tail) {
          store_if(true, span + first + step, *aligned_as<const Bits128>(staged + first + step));
        }
      }
    } else {
      copy_shifted<0>(span + first, tail - first, head * sizeof(T));
    }
    const bool at_head = lane_index() < kWarpSize / 2;
    const int edge = (at_head ? 0 : tail) + lane_index() % (kWarpSize / 2);
    if (edge < (at_head ? head : size_)) span[edge] = staged[edge];
  }

 private:
  __device__ static int start(int round) {
    return (round * kWarpSize + lane_index()) * kChunkLanes;
  }

  // Writes the thread's chunks among the `count` elements at `to`. They lie in the buffer `shift`
  // bytes past a boundary. The warp agrees on that, so a branch can find its whole words.
  template <int kWords>
  __device__ void copy_shifted(T* to, int count, int shift) const {
    if constexpr (constexpr int kNext = kWords + (sizeof(T) + 3) / 4; kNext < 4) {
      if (shift >= 4 * kNext) return copy_shifted<kNext>(to, count, shift);
    }
#pragma unroll 1
    for (int step = 0; step < count; step += kWarpSize * kChunkLanes) {
      auto window = read_shared<2 * kChunkLanes>(buffer_ + start(0) + step);
      window = shift_down<decltype(window), 16, 4>(window, 4 * kWords);
      store_if(true, to + step, bit_cast<Bits128>(shift_down<Chunk, 4, sizeof(T)>(window, shift)));
    }
  }

  T* buffer_;
  int size_, lead_;
  T* own_;
};

}  // namespace cukern
