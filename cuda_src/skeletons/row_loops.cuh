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

}  // namespace cukern
