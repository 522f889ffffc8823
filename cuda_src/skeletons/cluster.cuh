// How the blocks of a cluster hand each other their partials.
//
// Each block posts its partial straight into every block's shared memory, where an mbarrier counts
// the bytes in. A cluster barrier would do too, but it fences all memory and empties the L1 cache.
#pragma once

#include "common/intrinsics.cuh"

namespace cukern {

class Cluster {
  static constexpr int kMostBlocks = 16, kMostStatistics = 2, kMostPartialWords = 10;

  // No block gets more than one round ahead of another, so two boxes for each statistic suffice.
  struct Inbox {
    uint64 barriers[2 * kMostStatistics];
    uint32 words[2 * kMostStatistics][kMostBlocks * kMostPartialWords];
  };

 public:
  // Every thread calls this once, first.
  __device__ static void open() {
    if (threadIdx.x < 2 * kMostStatistics) mbarrier_init(shared<Inbox>().barriers[threadIdx.x]);
    cluster_arrive();
  }

  // The partials of all `blocks`, for the `kIndex`th statistic of the cluster's `round`th row.
  // Requires a block barrier since the last call for this statistic.
  template <int kIndex, class Partial>
  __device__ static const Partial* gather(const Partial& own, int rank, int blocks, int round) {
    constexpr int kWords = sizeof(Partial) / 4;
    static_assert(kIndex < kMostStatistics && kWords <= kMostPartialWords);
    if (kIndex == 0 && round == 0) cluster_wait();  // Every block has opened its inbox.

    Inbox& inbox = shared<Inbox>();
    const int box = 2 * kIndex + (round & 1);
    if (threadIdx.x == 0) mbarrier_expect(inbox.barriers[box], blocks * sizeof(Partial));
    if (int(threadIdx.x) < blocks) {
      const auto words = bit_cast<Array<uint32, kWords>>(own);
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        post_to_block<Inbox>(threadIdx.x, inbox.words[box][rank * kWords + i], words[i],
                             inbox.barriers[box]);
      }
    }
    mbarrier_wait(inbox.barriers[box], round >> 1 & 1);
    return reinterpret_cast<const Partial*>(inbox.words[box]);
  }
};

}  // namespace cukern
