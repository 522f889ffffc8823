// Groups: the threads that share a row.
#pragma once

#include "common/warp.cuh"

namespace cukern {

__device__ constexpr int power_of_two_from(int n) {
  return n <= 1 ? 1 : 2 * power_of_two_from((n + 1) / 2);
}

// `kMembers` lanes, `kSpacing` apart, of one warp or (`kWholeBlock`) of every warp in the block.
// A warp has a seat for 32 / kMembers groups.
template <int kMembers, int kSpacing, bool kWholeBlock, int kMostWarps = kWarpSize>
struct Group {
  static constexpr int kSeats = kWarpSize / kMembers;

  __device__ static int member() { return lane_index() / kSpacing % kMembers; }
  __device__ static int seat() {
    return kSpacing == 1 ? lane_index() / kMembers : lane_index() % kSpacing;
  }

  // For a group within a warp, or one that is the whole block: a thread's place, and the size.
  __device__ static int rank() { return kWholeBlock ? threadIdx.x : member(); }
  __device__ static int size() { return kWholeBlock ? blockDim.x : kMembers; }

  // Gives every member the combination of all members' values, in an order that only the group's
  // shape decides. `T{}` must be the identity.
  template <class T, class Combine>
  __device__ static T reduce(T value, Combine combine) {
    value = warp_reduce<kMembers, kSpacing>(value, combine);
    if constexpr (kWholeBlock) {
      constexpr int kReaders = smaller(kMembers, power_of_two_from(kMostWarps));
      auto& partials = shared<Array<Array<T, kSeats>, kMostWarps>>();
      __syncthreads();  // An earlier reduction may still be reading them.
      if (member() == 0) partials[warp_index()][seat()] = value;
      __syncthreads();
      value = {};
#pragma unroll
      for (int first = 0; first < kMostWarps; first += kReaders) {
        const int warp = first + member() % kReaders;
        if (warp < warp_count()) value = combine(value, partials[warp][seat()]);
      }
      value = warp_reduce<kReaders, kSpacing>(value, combine);
    }
    return value;
  }
};

// How a group folds its row.
enum class Fold {
  kPlain,
  kRolled,     // Slowly, in a loop that is not unrolled.
  kOverZeros,  // The terms are held and a zero adds nothing, so zeros may stand past the row's end.
};

using QuarterWarp = Group<kWarpSize / 4, 1, false>;
using HalfWarp = Group<kWarpSize / 2, 1, false>;
using WholeBlock = Group<kWarpSize, 1, true>;

}  // namespace cukern
