// Packs: a few neighbouring elements that one thread moves with one instruction.
#pragma once

#include "common/convert.cuh"

namespace cukern {

// `kLanes` elements, kept as whole 32-bit words so that narrow types share registers.
template <class T, int kLanes>
struct Pack {
  static constexpr int kBytes = kLanes * sizeof(T);
  static constexpr int kWords = (kBytes + 3) / 4;
  // A pack moves in `kChunks` accesses of `kChunkBytes`.
  static constexpr int kChunkBytes = smaller(kBytes, 16);
  static constexpr int kChunks = kBytes / kChunkBytes;
  using Chunk = Unsigned<kChunkBytes>;
  using Element = T;

  uint32 word[kWords];

  // The `index`th `Piece` of the pack's bytes.
  template <class Piece = Bits<T>>
  __device__ Piece get(int index) const {
    const int byte = index * sizeof(Piece);
    if constexpr (sizeof(Piece) < 4) {
      return Piece(word[byte / 4] >> (byte % 4 * 8));
    } else {
      Piece piece;
      memcpy(&piece, &word[byte / 4], sizeof(Piece));
      return piece;
    }
  }

  // Fills a piece that is still zero.
  template <class Piece>
  __device__ void put(int index, Piece piece) {
    const int byte = index * sizeof(Piece);
    if constexpr (sizeof(Piece) < 4) {
      word[byte / 4] |= uint32(piece) << (byte % 4 * 8);
    } else {
      memcpy(&word[byte / 4], &piece, sizeof(Piece));
    }
  }

  // Zeroes all lanes but the first `count`.
  __device__ void truncate(int count) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int kept = count * 8 * int(sizeof(T)) - 32 * i;
      word[i] &= sizeof(T) < 4 ? __funnelshift_lc(~0u, 0, larger(kept, 0)) : kept > 0 ? ~0u : 0;
    }
  }

  __device__ Compute<T> operator()(int lane) const { return decode<T>(get(lane)); }
};

// The pack whose lanes have the bits `bits(lane)`.
template <class T, int kLanes, class LaneBits>
__device__ Pack<T, kLanes> assemble(LaneBits bits) {
  Pack<T, kLanes> pack = {};
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) pack.put(lane, Bits<T>(bits(lane)));
  return pack;
}

// The pack whose lanes are `value(lane)`, rounded to `T`.
template <class T, int kLanes, class LaneValue>
__device__ Pack<T, kLanes> round_to_pack(LaneValue value) {
  if constexpr (kMinifloat<T> && kLanes > 1) {
    using Pair = Unsigned<2 * sizeof(T)>;
    return bit_cast<Pack<T, kLanes>>(assemble<Pair, kLanes / 2>(
        [&](int pair) { return round_pair<T>(value(2 * pair), value(2 * pair + 1)); }));
  } else {
    return assemble<T, kLanes>([&](int lane) { return encode<T>(value(lane)); });
  }
}

// A thread's share of a tile, in registers.
template <class T, int kLanes, int kPacks>
struct Values {
  mutable Pack<T, kLanes> pack[kPacks];

  __device__ Pack<T, kLanes> operator()(int index) const {
    // Left alone, the compiler keeps many 16-bit values unpacked from one pass over them to the
    // next, in twice the registers, and spills.
    if constexpr (kMinifloat<T> && kLanes * kPacks >= 32) {
#pragma unroll
      for (uint32& word : pack[index].word) forget(word);
    }
    return pack[index];
  }
};

}  // namespace cukern
