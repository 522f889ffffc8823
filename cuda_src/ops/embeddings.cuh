#pragma once

#include "common/types.cuh"

namespace cukern {

// Whether `id` names no row of a table. A negative id converts to a huge one.
template <class T>
__device__ bool is_missing(T id, Index rows) {
  return uint64(id) >= uint64(rows);
}

}  // namespace cukern
