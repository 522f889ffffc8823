// All the gradients of a norm, in one pass over its rows and a small sum.
#pragma once

#include "ops/norm_gradients.cuh"
#include "skeletons/row.cuh"

namespace cukern {

// An array, and how tiles reach it.
template <Access kAccess, Route kRoute, class T, class Strides>
struct Operand {
  T* data;
  const Strides& strides;

  template <class Tile>
  __device__ auto open(const Tile& tile) const {
    return tile.template open<kAccess, kRoute>(data, strides);
  }

  template <class Tile, class Expression>
  __device__ void store(const Tile& tile, Expression expression) const {
    const auto values = tile.template evaluate<T>([&](int pack) {
      return [value = expression(pack)](int lane) { return convert<T>(value(lane)); };
    });
    tile.template store<kAccess, kRoute>(data, strides, values);
  }

  template <class Tile>
  __device__ void prefetch(const Tile& tile) const {
    if constexpr (kRoute == Route::kLinear && kAccess <= Access::kShifted) {
      tile.for_each_pack([&](int pack) {
        const Run run = tile.run(pack);
        const T* line = data + dot(tile.line(pack), strides.outer) + run.origin;
        prefetch_if(run.count > 0, line + run.step);
      });
    }
  }
};

template <Access kAccess, Route kRoute, class T, class Strides>
__device__ Operand<kAccess, kRoute, T, Strides> operand(T* data, const Strides& strides) {
  return {data, strides};
}

// Stands for an array that the call does not have.
struct Absent {
  template <class Tile>
  __device__ auto open(const Tile&) const {
    return [](int) { return Pack<float, Tile::kLanes>{}; };
  }

  template <class Tile, class Expression>
  __device__ void store(const Tile&, Expression) const {}

  template <class Tile>
  __device__ void prefetch(const Tile&) const {}
};

struct SumEach {
  template <class T, int kSize>
  __device__ Array<T, kSize> operator()(Array<T, kSize> a, const Array<T, kSize>& b) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) a[i] += b[i];
    return a;
  }
};

// The sums of a thread's columns over the rows that it has seen.
template <class T, class Tile>
struct ColumnSums {
  using Sums = Array<T, Tile::kLanes>;
  Sums pack[Tile::kPacks] = {};

  // Writes the block's sums as its row of the `part`th matrix of partials. Rows are whole packs.
  template <int kWarps, class Parameters>
  __device__ void store(const Tile& tile, const Parameters& p, int part) const {
    T* row = static_cast<T*>(p.partials) + (part * gridDim.x + blockIdx.x) * p.pitch;
    constexpr bool kSharesColumns = Tile::kScope == Scope::kWarp;
    using Column = Group<kWarpSize / Tile::kMembers, Tile::kMembers, true, kWarps>;
    tile.for_each_pack([&](int index) {
      Sums sums = pack[index];
      if constexpr (kSharesColumns) sums = Column::reduce(sums, SumEach{});
      const Index column = tile.run(index).first();
      if (column < tile.packed_shape().size && (!kSharesColumns || threadIdx.x < Tile::kMembers)) {
        store_aligned(row + column, bit_cast<Pack<T, Tile::kLanes>>(sums), 0, Tile::kLanes);
      }
    });
  }
};

// Writes the gradient of each row of `x`, plus `carried`, to `dx` and to `copy`. Each block also
// sums the gradients of the weight and of the bias over its rows, for `sum_partials` to finish.
//
// Work      A fixed grid takes `turns` tiles in all. With kRoomy, a thread keeps its terms unpacked
//           and loads its next row early. Without, it has registers only for the packed row.
// Traffic   One read of `x`, `gradient` and `carried`, and one write of `dx` and `copy`.
// Order     Sums are taken in an order that depends on the shape and the grid alone.
template <class Config, class Tile, class X, class Gradient, class Carried, class Weight, class Dx,
          class Copy, class Parameters>
__device__ void norm_backward(X x, Gradient gradient, Carried carried, Weight weight, Dx dx,
                              Copy copy, const Parameters& p) {
  using T = typename Config::Real;
  const Tile first(p.geometry);
  const auto keep = [&](auto expression) {
    if constexpr (Config::kRoomy) {
      return first.template evaluate<T>(expression);
    } else {
      return expression;
    }
  };
  const auto fetch = [&](auto array, Index turn) {
    const Tile tile(p.geometry, turn);
    return tile.hold(array.open(tile));
  };

  const auto scales = keep([&](int pack) {
    return [w = weight.open(first)(pack), offset = convert<T>(p.weight_offset)](int lane) {
      return kSame<Weight, Absent> ? 1 : ieee::add(convert<T>(w(lane)), offset);
    };
  });
  ColumnSums<T, Tile> weight_sums, bias_sums;
  constexpr int kEarly = Config::kRoomy;
  auto next_x = fetch(x, blockIdx.x);
  auto next_gradient = fetch(gradient, blockIdx.x);
  auto next_carried = fetch(carried, blockIdx.x);

  for (Index turn = blockIdx.x; turn < p.turns; turn += gridDim.x) {
    const Tile tile(p.geometry, turn);
    const auto xs = kEarly ? next_x : fetch(x, turn);
    const auto gs = kEarly ? next_gradient : fetch(gradient, turn);
    const auto early_carried = next_carried;
    if constexpr (kEarly) {
      next_x = fetch(x, turn + gridDim.x);
      next_gradient = fetch(gradient, turn + gridDim.x);
      next_carried = fetch(carried, turn + gridDim.x);
    }
    // The L2 cache drops what it fetches too early. Ragged rows are slow enough to need the time.
    const auto look_ahead = [&](bool now) {
      if (!now || !Config::kPrefetches) return;
      const Tile later(p.geometry, turn + (kEarly + 1) * gridDim.x);
      x.prefetch(later), gradient.prefetch(later), carried.prefetch(later);
    };

    auto row = tile.template measure<0>(Moments<T, Config::kCentred>{convert<T>(p.eps)}, xs)(0);
    if (Tile::kScope == Scope::kWarp && tile.run(0).count == 0) row = {};  // It must add nothing.
    look_ahead(Config::kRagged);
    const auto normalised = keep([&](int pack) {
      return [&, a = xs(pack)](int lane) { return normalise(row, convert<T>(a(lane))); };
    });
    const auto scaled = keep([&](int pack) {
      return [g = gs(pack), scale = scales(pack)](int lane) {
        return ieee::multiply(convert<T>(g(lane)), scale(lane));
      };
    });
    const auto terms = [&](int pack) {
      return [g = scaled(pack), n = normalised(pack)](int lane) {
        return gradient_term<T>(g(lane), n(lane));
      };
    };

    // The fold visits each element once, so it takes the column sums on its way.
    const auto means = tile.template measure<1>(Projections<T, Config::kCentred>{}, [&](int pack) {
      return [&, pack, g = gs(pack), term = terms(pack)](int lane) {
        const auto each = term(lane);
        weight_sums.pack[pack][lane] += convert<T>(g(lane)) * each.n;
        bias_sums.pack[pack][lane] += convert<T>(g(lane));
        return each;
      };
    })(0);

    look_ahead(!Config::kRagged);
    const auto result = [&](int pack) {
      const auto more = kEarly ? early_carried(pack) : carried.open(tile)(pack);
      return [&, more, term = terms(pack)](int lane) {
        const T own = norm_gradient(row, means, term(lane));
        return kSame<Carried, Absent> ? own : own + convert<T>(more(lane));
      };
    };
    dx.store(tile, result);
    copy.store(tile, result);
  }

  constexpr int kWarps = Config::kMostThreads / kWarpSize;
  if constexpr (Config::kSumsWeight) weight_sums.template store<kWarps>(first, p, 0);
  if constexpr (Config::kSumsBias) bias_sums.template store<kWarps>(first, p, Config::kSumsWeight);
}

// Sums the rows of the `kPart`th matrix of partials.
//
// Work      Each matrix has `p.blocks` blocks. A block takes four packs of columns, and a
//           thread one pack of every so many rows.
template <class T, int kPart, class Parameters, class Result>
__device__ void sum_partials(const Parameters& p, Result* results) {
  constexpr int kLanes = 16 / sizeof(T), kSeats = 4;
  using Column = Group<kWarpSize / kSeats, kSeats, true>;
  using Sums = Array<T, kLanes>;
  const Index block = Index(blockIdx.x) - kPart * p.blocks;
  if (block < 0 || block >= p.blocks) return;

  const Run run = run_at<kLanes, true>((block * kSeats + Column::seat()) * kLanes, 0, p.width);
  const T* column = static_cast<const T*>(p.partials) + kPart * p.rows * p.pitch + run.first();
  Sums sums = {};
#pragma unroll 8
  for (Index row = threadIdx.x / kSeats; row < p.rows; row += blockDim.x / kSeats) {
    const auto pack = load_pack<Access::kAligned, kLanes>(column + row * p.pitch, 1, run.count);
    sums = SumEach{}(sums, bit_cast<Sums>(pack));
  }
  sums = Column::reduce(sums, SumEach{});
  const auto pack =
      round_to_pack<Result, kLanes>([&](int lane) { return convert<Result>(sums[lane]); });
  if (threadIdx.x < kSeats) store_pack<Access::kStrided>(results + run.first(), 1, pack, run.count);
}

}  // namespace cukern
