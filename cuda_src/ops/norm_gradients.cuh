// The backward pass of LayerNorm and RMSNorm. With n the normalised row, and p the gradient of the
// result times the weight, the gradient of x is (p - mean(p) - n * mean(p * n)) / deviation.
// RMSNorm has no mean(p).
#pragma once

#include "ops/norms.cuh"

namespace cukern {

template <class T>
struct GradientTerm {
  T p, n;
};

template <class T>
__device__ GradientTerm<T> gradient_term(T p, T n) {
  return {p, n};
}

// What the gradient of each element needs to know of its whole row.
template <class T, bool kCentred>
struct Projections {
  struct Partial {
    T count, plain, weighted;  // The sums of p and of p * n.
  };

  struct Means {
    T plain, weighted;

    __device__ Means operator+(const Means& other) const {
      return {kCentred ? plain + other.plain : 0, weighted + other.weighted};
    }
  };

  template <class Tile, class Terms>
  __device__ auto measure(const Tile& tile, const Terms& terms) const {
    const auto add = [](Means sums, GradientTerm<T> term, int) {
      return Means{kCentred ? sums.plain + term.p : 0, fma(term.p, term.n, sums.weighted)};
    };
    const auto sums = tile.template fold<Means>(terms, add, Sum{});
    Array<Partial, Tile::kRows> rows;
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) {
      rows[r] = {T(tile.chunk_width()), sums[r].plain, sums[r].weighted};
    }
    return rows;
  }

  template <class Group>
  __device__ static Partial merge(const Partial* chunks, Index count) {
    const auto total = [&](T Partial::* field) {
      return reduce_partials<Group>(
          chunks, count, [field](const Partial& chunk) { return chunk.*field; }, Sum{});
    };
    return {total(&Partial::count), total(&Partial::plain), total(&Partial::weighted)};
  }

  __device__ Means finish(const Partial& row, bool) const {
    const T weight = 1 / row.count;
    return {row.plain * weight, row.weighted * weight};
  }
};

template <class T, bool kCentred>
__device__ T norm_gradient(const Normaliser<T, kCentred>& row,
                           typename Projections<T, kCentred>::Means means, GradientTerm<T> term) {
  const T across = fma(-term.n, means.weighted, kCentred ? term.p - means.plain : term.p);
  return ieee::multiply(across * row.gain, row.scale);
}

}  // namespace cukern
