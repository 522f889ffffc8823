// The order in which the blocks of the row skeleton take their tiles. Each kind calls
// `visit(tile, next)`, where `next` is a tile that will be read soon.
#pragma once

#include "skeletons/row.cuh"

namespace cukern {

// One tile. A block loads nothing while it sums, and its registers bound what it has in flight. So
// it asks the L2 cache for the tile of a block that starts a little later.
struct Lookahead {
  Index distance;

  template <class Tile, class Visit>
  __device__ void run(const typename Tile::Geometry& geometry, Visit visit) const {
    Tile tile(geometry);
    visit(tile, Tile(geometry, blockIdx.x + distance));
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
// Work      The groups of a warp take turns at the rows that are due among a batch.
// Requires  `sweeps` is a power of two, and a warp's batch has at most 32 rows.
struct Sweeps {
  Divisor blocks;  // In each sweep.
  Index sweeps;
  Index batch;  // In rows for each group.

  template <class Tile, class Id, class Visit>
  __device__ void run(const typename Tile::Geometry& geometry, const Id* ids,
                      const typename Tile::Strides& strides, Visit visit) const {
    constexpr int kGroups = kWarpSize / Tile::kMembers;
    const Index first = Tile::first_row(geometry, blocks.remainder(blockIdx.x)) * batch;
    const Index row = first + lane_index();
    const Index sweep = Tile::of_row(geometry, row).id(ids, strides) & (sweeps - 1);
    const bool due = lane_index() < batch * kGroups && row < geometry.outer.size &&
                     sweep == blocks.quotient(blockIdx.x);
#pragma unroll 1
    for (uint32 rest = __ballot_sync(kWholeWarp, due); rest != 0;) {
      uint32 own = 0;
#pragma unroll
      for (int group = 0; group < kGroups; ++group, rest &= rest - 1) {
        if (group == lane_index() / Tile::kMembers) own = rest;
      }
      Tile tile = Tile::of_row(geometry, own ? first + __clz(__brev(own)) : geometry.outer.size);
      visit(tile, tile);
    }
  }
};

}  // namespace cukern
