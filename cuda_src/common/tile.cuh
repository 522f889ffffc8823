// Tiles: what a generated program sees of its skeleton.
//
// A tile gives each thread `kPacks` packs. The program opens its operands, evaluates expressions
// and stores them, and never computes an index:
//
//   const auto x = tile.open<Access::kAligned, Route::kLinear>(data, strides);
//   const auto y = tile.evaluate<Half>([&](int pack) {
//     const auto a = x(pack);
//     return [a](int lane) { return relu<Half>(a(lane)); };
//   });
//   tile.store<Access::kAligned, Route::kLinear>(result, result_strides, y);
//
// Packs run along the *packed* axes, flattened. The *outer* axes say which such line a pack is on.
#pragma once

#include "common/memory.cuh"
#include "common/shape.cuh"

namespace cukern {

// How a tile finds an operand's packs.
enum class Route {
  kLinear,      // One stride serves for all the packed axes.
  kUnravelled,  // Each packed axis has its stride, so a pack may straddle the end of an axis.
  kTransposed,  // Through registers: see TransposingTile.
  kStaged,      // Through shared memory: see RowTile.
  kSlab,        // Through shared memory, transposed: see Slab.
  kPerRow,      // One value for each row: see RowTile.
};

// Where a pack lies in its line, and how many of its lanes exist. A thread's packs share `origin`
// and differ by a constant `step`, which thus becomes an instruction's immediate offset.
struct Run {
  Index origin;
  int step, count;

  __device__ Index first() const { return origin + step; }
};

// The run of up to `kLanes` in a line of `size`. Unless `kRagged`, it is whole or empty.
template <int kLanes, bool kRagged>
__device__ Run run_at(Index origin, int step, Index size) {
  const Index left = size - origin;
  if constexpr (kRagged) return {origin, step, int(clamp<Index>(left - step, 0, kLanes))};
  return {origin, step, left > step ? kLanes : 0};
}

template <class T, class Expression>
struct Deferred {
  Expression expression;
};

// The base of a skeleton's tile, `Self`, which says where its packs lie:
//
//   Run run(int pack), Point<kOuterRank> line(int pack), const Shape<kPackedRank>& packed_shape()
template <class Self, int kLanes, int kPacks, int kPackedRank, int kOuterRank>
class TileBase {
 public:
  struct Strides {
    Point<kPackedRank> packed;
    Point<kOuterRank> outer;
  };

  template <class T>
  using Held = Values<T, kLanes, kPacks>;

  // An input, as a function from a pack's number to the pack. Nothing is read unless `exists`.
  template <Access kAccess, Route kRoute, bool kOnce = false, class T>
  __device__ auto open(const T* data, const Strides& strides, Index start = 0,
                       bool exists = true) const {
    return [this, data, &strides, start, exists](int pack) {
      Run run = self().run(pack);
      if (!exists) run.count = 0;
      const Index line = start + dot(self().line(pack), strides.outer);
      if (straddles<kAccess, kRoute>(run))
        return gather<kLanes>(data + line, run.count, lane_offsets(run, strides));
      if constexpr (kAccess == Access::kShifted && kRoute == Route::kLinear) {
        // Given each pack's address, the compiler would work out their one shift again and again.
        return load_lanes<kLanes>(data + sealed(line + run.origin), 0, run.count, run.step);
      }
      return load_pack<kAccess, kLanes, kOnce>(locate<kAccess, kRoute>(data, line, run, strides),
                                               strides.packed[0], run.count);
    };
  }

  // Holds an input as it is stored.
  template <class Input>
  __device__ auto hold(const Input& input) const {
    Held<typename decltype(input(0))::Element> values = {};
    self().for_each_pack([&](int pack) { values.pack[pack] = input(pack); });
    return values;
  }

  // Holds `expression(pack)(lane)` as a `T`.
  template <class T, class Expression>
  __device__ Held<T> evaluate(Expression expression) const {
    Held<T> values = {};
    self().for_each_pack([&](int pack) {
      values.pack[pack] = round_to_pack<T, kLanes>(expression(pack));
      // Put off until the stores, all packs' operands would be in registers at once.
      if constexpr (kPacks > 4 && kLanes > 1) {
#pragma unroll
        for (uint32& word : values.pack[pack].word) settle(word);
      }
    });
    return values;
  }

  // As `evaluate`, but a pack is worked out only when it is stored, and so needs no registers.
  template <class T, class Expression>
  __device__ Deferred<T, Expression> defer(Expression expression) const {
    return {expression};
  }

  template <Access kAccess, Route kRoute, class T, class Source>
  __device__ void store(T* data, const Strides& strides, const Source& source) const {
    drain(source, [&](int pack, const Pack<T, kLanes>& values) {
      const Run run = self().run(pack);
      const Index line = dot(self().line(pack), strides.outer);
      const bool split = straddles<kAccess, kRoute>(run);
      store_pack<kAccess>(locate<kAccess, kRoute>(data, line, run, strides), strides.packed[0],
                          values, split ? 0 : run.count);
      if (split) scatter(data + line, values, 0, run.count, lane_offsets(run, strides));
    });
  }

  template <class Visit>
  __device__ void for_each_pack(Visit visit) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) visit(pack);
  }

 protected:
  template <class T, class Visit>
  __device__ void drain(const Held<T>& values, Visit visit) const {
    self().for_each_pack([&](int pack) { visit(pack, values.pack[pack]); });
  }

  // No load may pass a store, so each pack is asked for a step ahead.
  template <class T, class Expression, class Visit>
  __device__ void drain(const Deferred<T, Expression>& source, Visit visit) const {
    auto next = round_to_pack<T, kLanes>(source.expression(0));
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const auto values = next;
      if (pack + 1 < kPacks) next = round_to_pack<T, kLanes>(source.expression(pack + 1));
      visit(pack, values);
    }
  }

 private:
  __device__ const Self& self() const { return static_cast<const Self&>(*this); }

  template <Access kAccess, Route kRoute, class T>
  __device__ T* locate(T* data, Index line, Run run, const Strides& strides) const {
    if constexpr (kRoute == Route::kLinear) {
      constexpr bool kDense = kAccess == Access::kAligned || kAccess == Access::kShifted;
      const Index stride = kDense ? 1 : kAccess == Access::kUniform ? 0 : strides.packed[0];
      return data + sealed(line + run.origin * stride) + run.step * stride;
    } else {
      return data + sealed(line + lane_offsets(run, strides)(0));
    }
  }

  template <Access kAccess, Route kRoute>
  __device__ bool straddles(Run run) const {
    if (kRoute == Route::kLinear || kAccess == Access::kAligned || kLanes == 1) return false;
    const Divisor& innermost = self().packed_shape().extent[0];
    return innermost.remainder(run.first()) + run.count > innermost.value;
  }

  __device__ auto lane_offsets(Run run, const Strides& strides) const {
    return [this, run, &strides](int lane) {
      return dot(self().packed_shape().unravel(run.first() + lane), strides.packed);
    };
  }
};

}  // namespace cukern
