// How the blocks of a cluster hand each other their partials.
//
// Each block posts its partial straight into every block's shared memory, where an mbarrier counts
// the bytes in. A cluster barrier would do too, but it fences all memory and empties the L1 cache.
#pragma once

#include "common/intrinsics.cuh"

namespace cukern {

class Cluster {
  static constexpr int kMostBlocks = 16, kMostStatistics = 2, kMostPartialWords = 10;

  struct Inbox {
    uint64 barriers[kMostStatistics];
    uint32 words[kMostStatistics][kMostBlocks * kMostPartialWords];
  };

 public:
  // Every thread calls this once, first.
  __device__ static void open() {
    if (threadIdx.x < kMostStatistics) mbarrier_init(shared<Inbox>().barriers[threadIdx.x]);
    cluster_arrive();
  }

  // The partials of all `blocks`, for the `kIndex`th statistic of the cluster's row.
  template <int kIndex, class Partial>
  __device__ static const Partial* gather(const Partial& own, int rank, int blocks) {
    constexpr int kWords = sizeof(Partial) / 4;
    static_assert(kIndex < kMostStatistics && kWords <= kMostPartialWords);
    if (kIndex == 0) cluster_wait();  // Every block has opened its inbox.

    uint64& barrier = shared<Inbox>().barriers[kIndex];
    uint32* box = shared<Inbox>().words[kIndex];
    if (threadIdx.x == 0) mbarrier_expect(barrier, blocks * sizeof(Partial));
    if (int(threadIdx.x) < blocks) {
      const auto words = bit_cast<Array<uint32, kWords>>(own);
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        post_to_block<Inbox>(threadIdx.x, box[rank * kWords + i], words[i], barrier);
      }
    }
    mbarrier_wait(barrier);
    return reinterpret_cast<const Partial*>(box);
  }
};

}  // namespace cukern
