// The gradient of `pad`: each element gathers those of its copies, so that no sum needs an atomic.
#pragma once

#include "common/convert.cuh"
#include "common/memory.cuh"
#include "skeletons/pad.cuh"

namespace cukern {

struct UnpadAxis {
  Index before, length, extent;
  Index low, high;  // The border has no copy of an element from `low` up to `high`.
  Divisor period;   // Of the repeating modes.

  // Calls `visit` on each padded position that copies element `at`, in rising order.
  template <PadMode kMode, class Visit>
  __device__ void for_each_copy(Index at, Visit visit) const {
    Index first = before + at, end = extent, step = 1, next_step = 1;
    if constexpr (kMode == PadMode::kEdge) {
      if (at < length - 1) end = first + 1;
      if (at == 0) first = 0;
    } else {
      const Index image = before + period.value - (kMode == PadMode::kSymmetric) - at;
      const Index ahead = period.remainder(first);
      const Index behind = kMode == PadMode::kWrap ? ahead : period.remainder(image);
      first = smaller(ahead, behind);
      step = ahead == behind ? period.value : larger(ahead, behind) - first;
      next_step = ahead == behind ? step : period.value - step;
    }
    for (Index position = first; position < end;) {
      visit(position);
      position += step;
      const Index taken = step;
      step = next_step, next_step = taken;
    }
  }
};

// Work      A thread takes kElements elements, a block apart. It first loads each one's own copy,
//           which is all that most have, and then goes back for those near a border.
// Requires  Bit i of kPadded says whether axis i is padded. The result is dense.
// Traffic   One read of the gradient and one write of the result.
template <class T, PadMode kMode, int kRank, uint32 kPadded, int kElements>
struct Unpadding {
  Shape<kRank> shape;  // Of the result.
  UnpadAxis axes[kRank];
  Point<kRank> strides;
  Index origin;  // The offset of the first element's own copy.

  __device__ void operator()(const Bits<T>* gradient, Bits<T>* result) const {
    const auto flat = [](int i) {
      return Index((Index(blockIdx.x) * kElements + i) * blockDim.x + threadIdx.x);
    };
    Bits<T> values[kElements];
    uint32 copied = 0;
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      const Point<kRank> point = shape.unravel(smaller(flat(i), shape.size - 1));
      values[i] = load_if<Bits<T>>(flat(i) < shape.size, gradient + origin + dot(point, strides));
      copied |= uint32(flat(i) < shape.size && is_copied(point)) << i;
    }
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      store_if(flat(i) < shape.size && !(copied >> i & 1), result + flat(i), values[i]);
    }
    for (int i = 0; copied >> i; ++i) {
      if (!(copied >> i & 1)) continue;
      result[flat(i)] = encode<T>(convert<T>(sum(gradient, shape.unravel(flat(i)))));
    }
  }

 private:
  __device__ bool is_copied(const Point<kRank>& point) const {
    bool found = false;
#pragma unroll
    for (int i = 0; i < kRank; ++i) {
      if (kPadded >> i & 1) found |= point[i] < axes[i].low || point[i] >= axes[i].high;
    }
    return found;
  }

  // In float64, because a wide border gives one element very many terms.
  template <int kAxis = kRank - 1>
  __device__ double sum(const Bits<T>* gradient, const Point<kRank>& point) const {
    if constexpr (kAxis < 0) {
      return convert<double>(decode<T>(*gradient));
    } else if constexpr (kPadded >> kAxis & 1) {
      double total = 0;
      axes[kAxis].template for_each_copy<kMode>(point[kAxis], [&](Index position) {
        total += sum<kAxis - 1>(gradient + position * strides[kAxis], point);
      });
      return total;
    } else {
      return sum<kAxis - 1>(gradient + point[kAxis] * strides[kAxis], point);
    }
  }
};

}  // namespace cukern
