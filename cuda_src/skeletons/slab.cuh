// Slabs: neighbouring rows of a transposed array, which a block keeps in shared memory.
//
// Threads sum a row in the same order however it lies. Where its elements are far apart, and those
// of the next row beside them, a slab lets global memory be reached across the rows all the same.
#pragma once

#include "common/memory.cuh"
#include "common/shape.cuh"

namespace cukern {

// Requires  `rows` divides the block's threads.
template <class Strides>
struct Slab : Strides {
  Index offset;  // In bytes, within the block's dynamic shared memory.
  Index pitch;   // An odd number of packs or words, which spreads the rows over the banks.
  Divisor rows;

  template <class T>
  __device__ T* row(Index row) const {
    return aligned_as<T>(dynamic_shared() + offset) + (row & (rows.value - 1)) * pitch;
  }

  template <class T, class Geometry>
  __device__ void copy_in(const T* data, const Geometry& geometry) const {
    for_each_batch<Bits<T>>(geometry, [&](Bits<T>* own, Index at, int step, int left) {
      Bits<T> batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        batch[i] = load_if<Bits<T>>(i * step < left, data + at + i * step * this->packed[0]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i * step < left) own[i * step] = batch[i];
      }
    });
  }

  template <class T, class Geometry>
  __device__ void copy_out(T* data, const Geometry& geometry) const {
    for_each_batch<Bits<T>>(geometry, [&](Bits<T>* own, Index at, int step, int left) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Bits<T> bits = i * step < left ? own[i * step] : 0;
        store_if(i * step < left, data + at + i * step * this->packed[0], bits);
      }
    });
  }

 private:
  static constexpr int kBatch = 16;

  // A thread copies every `step`th element of one row. `at` is where a batch starts in the array.
  template <class T, class Geometry, class Visit>
  __device__ void for_each_batch(const Geometry& geometry, Visit visit) const {
    const Index own_row = Index(blockIdx.x) * rows.value + rows.remainder(threadIdx.x);
    if (own_row >= geometry.outer.size) return;
    const Index start = dot(geometry.outer.unravel(own_row), this->outer);
    const int step = rows.quotient(blockDim.x), width = geometry.packed.size;
#pragma unroll 1
    for (int column = rows.quotient(threadIdx.x); column < width; column += kBatch * step) {
      visit(row<T>(own_row) + column, start + column * this->packed[0], step, width - column);
    }
  }
};

}  // namespace cukern
