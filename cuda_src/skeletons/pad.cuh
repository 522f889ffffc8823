// The pad skeleton: each result element is one input element, found by an index map per axis.
#pragma once

#include "common/tile.cuh"

namespace cukern {

enum class PadMode { kConstant, kEdge, kReflect, kSymmetric, kWrap };

struct PadAxis {
  Index before, length;
  Index phase;     // -before, modulo the period.
  Divisor period;  // Of the repeating modes.
  Index priority;  // Where constant borders meet, the axis with the highest fills the corner.

  // The input position that result position `at` copies.
  template <PadMode kMode>
  __device__ Index source(Index at) const {
    if constexpr (kMode == PadMode::kConstant) return at - before;
    if constexpr (kMode == PadMode::kEdge) return clamp<Index>(at - before, 0, length - 1);
    const Index turn = period.remainder(at + phase);
    if constexpr (kMode == PadMode::kWrap) return turn;
    return smaller(turn, period.value - (kMode == PadMode::kSymmetric) - turn);
  }
};

// Work      Walks the result in aligned packs. A pack that copies consecutive input elements, or is
//           all one constant, moves whole. The warp lists the others and then copies them an
//           element to a lane, so that a narrow border keeps no lane waiting. Where rows are so
//           short that few packs could move whole, `gather_packs` is quicker.
// Requires  Bit i of kPadded says whether axis i is padded. The first kRunAxes axes (1 or 2) are
//           one run in the input, in which only the last is padded. Without kDense the result may
//           lie anywhere, and is written by elements.
// Traffic   One read of the input and one write of the result.
template <class T, PadMode kMode, int kRank, uint32 kPadded, int kRunAxes, Access kAccess,
          bool kDense>
struct Padding {
  static constexpr int kLanes = 16 / sizeof(T);
  static constexpr int kPacks = 2;
  static constexpr int kWarps = 8;

  Shape<kRank> shape;  // Of the result.
  PadAxis axes[kRank];
  Point<kRank> strides, result_strides;
  Index run_begin, run_end, run_size;  // The input's part of a run, and the whole run.
  alignas(16) T constants[kRank][2];

  __device__ void move_packs(const T* input, T* result) const {
    auto& borders = shared<Array<Array<uint8, kPacks * kWarpSize>, kWarps>>()[warp_index()];
    Pack<T, kLanes> packs[kPacks];
    bool whole[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const Index first = first_of(i * kWarpSize + lane_index());
      const Point<kRank> point = shape.unravel(first);
      const Source source = locate(point);
      whole[i] = kDense && first + kLanes <= shape.size && moves_whole(point);
      packs[i] = load_pack<kAccess, kLanes>(input + source.offset, strides[0],
                                            whole[i] && !source.is_constant ? kLanes : 0);
      if (source.is_constant) packs[i] = assemble<T, kLanes>([&](int) { return source.constant; });
    }

    int listed = 0;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int pack = i * kWarpSize + lane_index();
      store_aligned(result + first_of(pack), packs[i], 0, whole[i] ? kLanes : 0);
      const bool is_border = !whole[i] && first_of(pack) < shape.size;
      const uint32 lanes = __ballot_sync(kWholeWarp, is_border);
      if (is_border) borders[listed + __popc(lanes & ((1u << lane_index()) - 1))] = pack;
      listed += __popc(lanes);
    }
    __syncwarp();
    copy_elements(input, result, listed * kLanes,
                  [&](uint32 i) { return first_of(borders[i / kLanes]) + Index(i % kLanes); });
  }

  // Makes each pack of a dense result from single elements.
  __device__ void gather_packs(const T* input, T* result) const {
    const auto run = [&](int i) {
      return run_at<kLanes, true>(first_of(lane_index()), i * kWarpSize * kLanes, shape.size);
    };
    Pack<T, kLanes> packs[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      packs[i] = assemble<T, kLanes>([&](int lane) {
        return element(input, shape.unravel(run(i).first() + lane), lane < run(i).count);
      });
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      store_aligned(result + run(i).first(), packs[i], 0, run(i).count);
    }
  }

 private:
  struct Source {
    Index offset;
    bool is_constant;
    T constant;
  };

  // Where one of the warp's packs starts in the result.
  __device__ static Index first_of(int pack) {
    return ((Index(blockIdx.x) * kWarps + warp_index()) * (kPacks * kWarpSize) + pack) * kLanes;
  }

  __device__ Source locate(Point<kRank> point) const {
    Source source = {};
    Index priority = -1;
#pragma unroll
    for (int i = 0; i < kRank; ++i) {
      if (!(kPadded >> i & 1)) continue;
      point[i] = axes[i].template source<kMode>(point[i]);
      const bool outside = Bits<Index>(point[i]) >= Bits<Index>(axes[i].length);
      if (kMode == PadMode::kConstant && outside && axes[i].priority > priority) {
        priority = axes[i].priority;
        source.is_constant = true;
        source.constant = point[i] < 0 ? constants[i][0] : constants[i][1];
      }
    }
    source.offset = dot(point, strides);
    return source;
  }

  __device__ T element(const T* input, const Point<kRank>& point, bool exists) const {
    const Source source = locate(point);
    const T value = load_if<T>(exists && !source.is_constant, input + source.offset);
    return source.is_constant ? source.constant : value;
  }

  __device__ bool moves_whole(const Point<kRank>& point) const {
    Index at = point[0];
    if constexpr (kRunAxes == 2) at += point[1] * axes[0].length;
    const auto within = [&](Index begin, Index end) { return at >= begin && at + kLanes <= end; };
    return kLanes == 1 || within(run_begin, run_end) ||
           (kRunAxes == 2 && point[0] + kLanes <= axes[0].length) ||
           (kMode == PadMode::kConstant && (within(0, run_begin) || within(run_end, run_size)));
  }

  // Has the warp copy the result's elements `flat(0)` to `flat(count - 1)`, a few loads at a time.
  template <class Flat>
  __device__ void copy_elements(const T* input, T* result, int count, Flat flat) const {
    constexpr int kBatch = 2;
    for (int first = lane_index(); first < count; first += kBatch * kWarpSize) {
      T values[kBatch];
      Index offsets[kBatch];
      bool exists[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Index at = flat(smaller(first + i * kWarpSize, count - 1));
        const Point<kRank> point = shape.unravel(at);
        exists[i] = first + i * kWarpSize < count && at < shape.size;
        values[i] = element(input, point, exists[i]);
        offsets[i] = kDense ? at : dot(point, result_strides);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) store_if(exists[i], result + offsets[i], values[i]);
    }
  }
};

}  // namespace cukern
