// The map skeleton: each result element depends on the same element of each input.
#pragma once

#include "common/tile.cuh"

namespace cukern {

// Walks the result in memory order, whatever its rows' width.
//
// Work      A block takes kThreads * kPacks consecutive packs.
// Traffic   One read of each input and one write of each result.
template <int kThreads, int kLanes, int kPacks, int kRank>
class FlatTile
    : public TileBase<FlatTile<kThreads, kLanes, kPacks, kRank>, kLanes, kPacks, kRank, 1> {
 public:
  using Geometry = Shape<kRank>;

  __device__ explicit FlatTile(const Geometry& shape) : shape_(shape) {}

  __device__ const Shape<kRank>& packed_shape() const { return shape_; }
  __device__ Point<1> line(int) const { return {}; }

  __device__ Run run(int pack) const {
    const Index first = Index(blockIdx.x) * (kPacks * kThreads) + Index(threadIdx.x);
    return run_at<kLanes, true>(first * kLanes, pack * (kThreads * kLanes), shape_.size);
  }

 private:
  const Geometry& shape_;
};

// For inputs whose contiguous axis is not the result's. Each thread takes a square of kLanes by
// kLanes elements, which is kLanes packs whichever way it is cut, so the transposition is only a
// renaming of registers.
//
// Work      A block takes kSide by kSide squares, and a warp 8 by 4 of them.
// Requires  The packed axis is the result's contiguous one, outer axis 0 the transposed inputs'.
// Traffic   One read of each input and one write of each result, in runs of 4 or 8 packs.
template <int kLanes, int kOuterRank, bool kRagged>
class TransposingTile
    : public TileBase<TransposingTile<kLanes, kOuterRank, kRagged>, kLanes, kLanes, 1, kOuterRank> {
  using Base = TileBase<TransposingTile, kLanes, kLanes, 1, kOuterRank>;
  static constexpr int kSide = 16;

 public:
  struct Geometry {
    Shape<1> packed;
    Index height;                  // The extent of outer axis 0.
    Shape<kOuterRank + 1> blocks;  // The grid: along the packed axis, then the outer ones.
  };

  __device__ explicit TransposingTile(const Geometry& geometry) : geometry_(geometry) {
    const auto block = geometry.blocks.unravel(blockIdx.x);
    first_ = (block[0] * kSide + warp_index() % 2 * 8 + lane_index() % 8) * kLanes;
#pragma unroll
    for (int axis = 0; axis < kOuterRank; ++axis) corner_[axis] = block[axis + 1];
    corner_[0] = (corner_[0] * kSide + warp_index() / 2 * 4 + lane_index() / 8) * kLanes;
  }

  __device__ const Shape<1>& packed_shape() const { return geometry_.packed; }

  __device__ Point<kOuterRank> line(int pack) const {
    Point<kOuterRank> point = corner_;
    point[0] += pack;
    return point;
  }

  __device__ Run run(int pack) const {
    return run_at<kLanes, kRagged>(first_, 0, pack < rows().count ? geometry_.packed.size : 0);
  }

  template <Access kAccess, Route kRoute, class T>
  __device__ auto open(const T* data, const typename Base::Strides& strides) const {
    if constexpr (kRoute == Route::kTransposed) {
      const T* corner = data + dot(corner_, strides.outer) + first_ * strides.packed[0];
      Array<Pack<T, kLanes>, kLanes> columns;
      this->for_each_pack([&](int column) {
        columns[column] =
            load_pack<kAccess, kLanes>(corner + column * strides.packed[0], strides.outer[0],
                                       column < run(0).count ? rows().count : 0);
      });
      return [columns](int pack) {
        return assemble<T, kLanes>([&](int lane) { return columns[lane].get(pack); });
      };
    } else {
      return Base::template open<kAccess, kRoute>(data, strides);
    }
  }

 private:
  __device__ Run rows() const { return run_at<kLanes, kRagged>(corner_[0], 0, geometry_.height); }

  const Geometry& geometry_;
  Index first_;
  Point<kOuterRank> corner_;
};

}  // namespace cukern
