// The statistics that the row skeleton takes. skeletons/row.cuh states their interface.
#pragma once

#include "common/convert.cuh"
#include "common/group.cuh"
#include "common/ieee.cuh"

namespace cukern {

// Combines `term(partial)` over `count` partials, with every thread of `Group`.
template <class Group, class Partial, class Term, class Combine>
__device__ auto reduce_partials(const Partial* partials, Index count, Term term, Combine combine) {
  decltype(term(*partials)) total = {};
  if constexpr (kSame<Group, HalfWarp>) {  // A cluster's, which are no more than its threads.
    if (Group::rank() < count) total = term(partials[Group::rank()]);
  } else {
#pragma unroll 8
    for (Index i = Group::rank(); i < count; i += Group::size())
      total = combine(total, term(partials[i]));
  }
  return Group::reduce(total, combine);
}

// The sum of a row: of `Term`s within a chunk, and of `T`s beyond.
template <class T, class Term = T>
struct Total {
  using Partial = T;

  template <class Tile, class Terms>
  __device__ auto measure(const Tile& tile, const Terms& terms) const {
    const auto sums = tile.template fold<Term>(
        terms, [](Term sum, auto term, int) { return sum + Term(term); }, Sum{});
    Array<T, Tile::kRows> partials;
#pragma unroll
    for (int row = 0; row < Tile::kRows; ++row) partials[row] = sums[row];
    return partials;
  }

  template <class Group>
  __device__ static T merge(const T* partials, Index count) {
    return reduce_partials<Group>(partials, count, [](T sum) { return sum; }, Sum{});
  }

  __device__ T finish(T sum, bool) const { return sum; }
};

using Count = Total<int64, int32>;

// The largest magnitude in a row, or NaN if there is one.
template <class T>
struct Peak {
  using Partial = Bits<T>;

  template <Fold kFold = Fold::kPlain, class Tile, class Terms>
  __device__ auto measure(const Tile& tile, const Terms& terms) const {
    return tile.template fold<Partial, kFold>(
        terms, [](Partial peak, T x, int) { return larger(peak, magnitude_bits(x)); }, Largest{});
  }

  template <class Group>
  __device__ static Partial merge(const Partial* partials, Index count) {
    return reduce_partials<Group>(partials, count, [](Partial peak) { return peak; }, Largest{});
  }

  __device__ T finish(Partial peak, bool) const { return bit_cast<T>(peak); }
};

}  // namespace cukern
