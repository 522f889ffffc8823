// The ways in which a block of the row skeleton takes several tiles. Each calls `visit(tile,
// next)`.
#pragma once

#include "skeletons/row.cuh"

namespace cukern {

// Every so many tiles, so that the block reads its weights once.
struct Rounds {
  Index tiles;

  template <class Tile, class Visit>
  __device__ void run(const typename Tile::Geometry& geometry, Visit visit) const {
    int round = 0;
#pragma unroll 1
    for (Index number = blockIdx.x; number < tiles; number += gridDim.x) {
      Tile tile(geometry, number, round++);
      visit(tile, Tile(geometry, number + gridDim.x));
    }
  }
};

// The tiles that make up the block's slabs, between the copies that fill and empty those.
struct SlabTiles {
  Index tiles;

  template <class Tile, class Visit>
  __device__ void run(const typename Tile::Geometry& geometry, Visit visit) const {
    __syncthreads();
#pragma unroll 1
    for (int round = 0; round < tiles; ++round) {
      Tile tile(geometry, Index(blockIdx.x) * tiles + round);
      visit(tile, tile);
    }
    __syncthreads();
  }
};

// The grid sweeps over the rows several times, and each time takes those whose id leaves a certain
// remainder. The part of the table in use then fits the L2 cache, and is read from memory once.
//
// Work      A group of threads takes the rows that are due among a batch.
// Requires  A group has whole warps and one row. `sweeps` is a power of two, `batch` at most 32.
struct Sweeps {
  Divisor blocks;  // In each sweep.
  Index sweeps, batch;

  template <class Tile, class Id, class Visit>
  __device__ void run(const typename Tile::Geometry& geometry, const Id* ids,
                      const typename Tile::Strides& strides, Visit visit) const {
    const Index first = Tile::group_of(geometry, blocks.remainder(blockIdx.x)) * batch;
    const Index row = first + lane_index();
    const bool due = lane_index() < batch && row < geometry.outer.size &&
                     Index(Tile(geometry, row, 0, 0).id(ids, strides) & (sweeps - 1)) ==
                         blocks.quotient(blockIdx.x);
#pragma unroll 1
    for (uint32 rest = __brev(__ballot_sync(kWholeWarp, due)); rest != 0;
         rest ^= 0x80000000u >> __clz(rest)) {
      Tile tile(geometry, first + __clz(rest), 0, 0);
      visit(tile, tile);
    }
  }
};

}  // namespace cukern
