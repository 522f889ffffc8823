// The select skeleton: the indices at which a predicate holds, in order. It takes three launches.
//
//   mark    reads the input once, into the marks and the count of each tile
//   scan    turns the counts into the end of each tile's stretch of the result
//   expand  turns the marks into indices
//
// A tile's marks are a bit for each element or, where that is shorter, a list of 16-bit offsets.
#pragma once

#include "skeletons/map.cuh"

namespace cukern {

constexpr int kSelectThreads = 256;
constexpr int kSelectWarps = kSelectThreads / kWarpSize;
constexpr int kWordsPerThread = 4;
constexpr int kSelectTile = kSelectThreads * kWordsPerThread * 32;
constexpr int kMostListed = kSelectTile / 16;

// Tells the host the total, where it must allocate the result. That comes from the marking blocks,
// so that the scan can run while the host answers.
struct Mailbox {
  static constexpr int kTileBits = 24;

  volatile int64* cell;  // In pinned memory, or null if the host does not wait.
  uint64* running;       // The total so far, above the number of tiles in it. Zero between calls.

  // One thread of each block calls it.
  __device__ void add(int count) const {
    if (cell == nullptr) return;
    uint64 before = 0;
    if (gridDim.x > 1) {
      before = atomicAdd(running, uint64(count) << kTileBits | 1);
      if (before % (1 << kTileBits) != gridDim.x - 1) return;
      *running = 0;
      __threadfence();
    }
    *cell = (before >> kTileBits) + count;
  }
};

// A bit for each lane of a pack at which `predicate` holds.
template <int kLanes, class Tile, class Predicate>
__device__ uint32 flags_of(const Tile& tile, Predicate predicate, int pack) {
  const auto holds = predicate(pack);
  uint32 flags = 0;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    if (holds(lane)) flags |= 1u << lane;
  }
  return flags & ((1u << tile.run(pack).count) - 1);
}

// The sum of the `total`s of the warps before this one, and of all of them.
template <class T>
__device__ Array<T, 2> scan_warps(T total) {
  auto& totals = shared<Array<T, kWarpSize>>();
  if (lane_index() == 0) totals[warp_index()] = total;
  __syncthreads();
  const T own = lane_index() < warp_count() ? totals[lane_index()] : 0;
  const T through = warp_scan(own);
  return {from_lane(through - own, warp_index()), from_lane(through, kWarpSize - 1)};
}

// Calls `visit(bit)` for each set bit, from the highest down.
template <class Visit>
__device__ void for_each_bit(uint32 word, Visit visit) {
  while (word != 0) {
    const int bit = 31 - __clz(word);
    word ^= 1u << bit;
    visit(bit);
  }
}

// A tile's marks in shared memory, of which each thread moves 16 bytes.
struct TileMarks {
  Bits128 chunks[kSelectThreads];

  __device__ Bits128& own() { return chunks[threadIdx.x]; }
  __device__ uint16* list() { return aligned_as<uint16>(chunks); }

  __device__ static Index index(Index tile) { return tile * kSelectThreads + threadIdx.x; }
  __device__ static bool is_needed(int count) { return int(threadIdx.x) * 8 < count; }
};

// Stores and counts the marks of the block's tile, of which each thread has four `words`.
__device__ inline void tally(Bits128 words, uint32* marks, int64* counts, Mailbox mailbox) {
  int own = 0;
#pragma unroll
  for (const uint32 word : words.word) own += __popc(word);
  const int through = warp_scan(own);
  const auto warps = scan_warps(from_lane(through, kWarpSize - 1));
  const int count = warps[1];
  if (threadIdx.x == kSelectThreads - 1) {
    counts[blockIdx.x] = count;
    mailbox.add(count);
  }
  if (count <= kMostListed) {
    auto& tile = shared<TileMarks>();
    int end = warps[0] + through;
#pragma unroll
    for (int i = kWordsPerThread - 1; i >= 0; --i) {
      const int first = (threadIdx.x * kWordsPerThread + i) * 32;
      for_each_bit(words.word[i], [&](int bit) { tile.list()[--end] = first + bit; });
    }
    __syncthreads();
    words = tile.own();
  }
  store_if(TileMarks::is_needed(count), aligned_as<Bits128>(marks) + TileMarks::index(blockIdx.x),
           words);
}

// Work      A block marks kSelectTile elements.
// Traffic   One read of the input, and a bit written for each element.
template <int kLanes, int kRank>
class MarkingTile
    : public FlatTile<kSelectThreads, kLanes, kSelectTile / kSelectThreads / kLanes, kRank> {
  static constexpr int kPacks = kSelectTile / kSelectThreads / kLanes;
  using Flags = Unsigned<kLanes / 8>;
  using Base = FlatTile<kSelectThreads, kLanes, kPacks, kRank>;

 public:
  using Base::Base;

  // The input streams past the L2 cache, which thus keeps the marks for `expand`.
  template <Access kAccess, Route kRoute, class T>
  __device__ auto open(const T* data, const typename Base::Strides& strides) const {
    return Base::template open<kAccess, kRoute, kRoute == Route::kLinear>(data, strides);
  }

  // `kBatch` packs are in flight at a time.
  template <int kBatch, class Predicate>
  __device__ void mark(Predicate predicate, uint32* marks, int64* counts, Mailbox mailbox) const {
    Flags* flags = aligned_as<Flags>(shared<TileMarks>().chunks) + threadIdx.x;
#pragma unroll 1
    for (int first = 0; first < kPacks; first += kBatch) {
      Flags batch[kBatch] = {};
      if (this->run(first).count > 0) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) batch[i] = flags_of<kLanes>(*this, predicate, first + i);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) flags[(first + i) * kSelectThreads] = batch[i];
    }
    __syncthreads();
    tally(shared<TileMarks>().own(), marks, counts, mailbox);
  }
};

// For an input whose rows lie side by side in memory. `tally_words` must follow.
//
// Work      A thread marks one of the words that start in its row, and its neighbour the next
// row's.
template <int kRank>
class CrossMarkingTile : public TileBase<CrossMarkingTile<kRank>, 8, 4, kRank, 1> {
 public:
  struct Geometry {
    Shape<3> threads;  // Adjoining rows, a row's words, and further such sets of rows.
    Index width;
    Shape<kRank> shape;
  };

  __device__ explicit CrossMarkingTile(const Geometry& geometry) : shape_(geometry.shape) {
    const auto at = geometry.threads.unravel(Index(blockIdx.x) * kSelectThreads + threadIdx.x);
    const int64 start = int64(at[2] * geometry.threads.extent[0].value + at[0]) * geometry.width;
    const int64 first = (start + 31) / 32 * 32 + at[1] * 32;
    first_ = first < start + geometry.width ? smaller<int64>(first, shape_.size) : shape_.size;
  }

  __device__ const Shape<kRank>& packed_shape() const { return shape_; }
  __device__ Point<1> line(int) const { return {}; }
  __device__ Run run(int pack) const { return run_at<8, true>(first_, 8 * pack, shape_.size); }

  template <class Predicate>
  __device__ void mark(Predicate predicate, uint32* marks) const {
    uint32 word = 0;
    this->for_each_pack([&](int pack) { word |= flags_of<8>(*this, predicate, pack) << 8 * pack; });
    store_if(first_ < shape_.size, marks + first_ / 32, word);
  }

 private:
  const Shape<kRank>& shape_;
  Index first_;
};

// Counts the first `size` words of marks, and clears the rest.
__device__ inline void tally_words(Index size, uint32* marks, int64* counts, Mailbox mailbox) {
  const Index first = (Index(blockIdx.x) * kSelectThreads + threadIdx.x) * kWordsPerThread;
  const auto words = load_pack<Access::kStrided, kWordsPerThread>(
      marks + first, 1, clamp<Index>(size - first, 0, kWordsPerThread));
  tally(bit_cast<Bits128>(words), marks, counts, mailbox);
}

// Replaces each count by the sum up to and including it.
//
// Work      One block. There is one count for every kSelectTile elements, so that is enough: on
//           an H200, 8,192 counts take 4 us and 131,072 take 19, against 28 and 52 for
//           `cupy.cumsum`.
__device__ inline void scan(Index tiles, int64* counts) {
  constexpr int kEach = 8;
  int64 before = 0;
  for (Index round = 0; round < tiles; round += blockDim.x * kEach) {
    const Index first = round + warp_index() * (kWarpSize * kEach) + lane_index();
    int ends[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      ends[i] = first + i * kWarpSize < tiles ? counts[first + i * kWarpSize] : 0;
    }
    int total = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      ends[i] = warp_scan(ends[i]);
      const int sum = from_lane(ends[i], kWarpSize - 1);
      ends[i] += total;
      total += sum;
    }
    const auto warps = scan_warps(total);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (first + i * kWarpSize < tiles)
        counts[first + i * kWarpSize] = before + warps[0] + ends[i];
    }
    before += warps[1];
    __syncthreads();
  }
}

// The result of a search: `kRank` arrays of indices, or (`kStacked`) one array of points.
template <class T, int kRank, bool kStacked>
struct Indices {
  static constexpr int kArrays = kStacked ? 1 : kRank;
  static constexpr int kPerPoint = kRank / kArrays;

  Array<T*, kArrays> arrays;
  const Shape<kRank>& shape;

  // Has one `warp` of `warps` write its share of `count` points from the `start`th on, of which the
  // ith is at `flat(i)`.
  template <class Flat>
  __device__ void write(int64 start, int count, int warp, int warps, Flat flat) const {
    const int64 base = start * kPerPoint;
    // Starting before the first value makes every store but that one cover whole sectors.
    const int first = warp * kWarpSize + lane_index() - int(base & 7);
#pragma unroll 1
    for (int value = first; value < count * kPerPoint; value += warps * kWarpSize) {
      if (value < 0) continue;
      const auto point = shape.unravel(flat(uint32(value) / kPerPoint));
      if constexpr (kStacked) {
        Index coordinate = point[0];
#pragma unroll
        for (int axis = 1; axis < kRank; ++axis) {
          if (uint32(value) % kRank == uint32(kRank - 1 - axis)) coordinate = point[axis];
        }
        store_streamed(arrays[0] + base + value, Bits<T>(coordinate));
      } else {
#pragma unroll
        for (int axis = 0; axis < kRank; ++axis) {
          store_streamed(arrays[axis] + base + value, Bits<T>(point[kRank - 1 - axis]));
        }
      }
    }
  }

  // Has the grid fill the points from `begin` to `end`.
  __device__ void fill(int64 begin, int64 end, T value) const {
    const int64 thread = int64(blockIdx.x) * blockDim.x + threadIdx.x;
#pragma unroll 1
    for (int64 i = begin * kPerPoint + thread; i < end * kPerPoint;
         i += int64(gridDim.x) * blockDim.x) {
#pragma unroll
      for (T* array : arrays.item) array[i] = value;
    }
  }
};

// What a block has of the result. Where tiles are too few to fill the GPU, several share each.
struct Stretch {
  Index tile;
  int part, parts;
  int64 start;
  int count;  // Of the tile's points that the result has room for.
};

template <class Result>
__device__ void expand_list(const uint32* marks, const Stretch& own, const Result& result) {
  auto& tile = shared<TileMarks>();
  tile.own() = load_if<Bits128>(TileMarks::is_needed(own.count),
                                aligned_as<const Bits128>(marks) + TileMarks::index(own.tile));
  __syncthreads();
  result.write(own.start, own.count, own.part * kSelectWarps + warp_index(),
               own.parts * kSelectWarps,
               [&](uint32 entry) { return own.tile * kSelectTile + tile.list()[entry]; });
}

// Work      A warp lists the marks of 32 words in shared memory, then writes the list out, so that
//           stores are coalesced at any density.
template <class Result>
__device__ void expand_bits(const uint32* marks, const Stretch& own, const Result& result) {
  // Swapping banks spreads the lanes of a dense mask over them.
  const auto slot = [](uint32 entry) { return entry ^ (entry >> 5 & 0x3e); };
  auto& list = shared<Array<Array<uint16, kWarpSize * 32>, kSelectWarps>>()[warp_index()];

  const Index first_word = (own.tile * kSelectWarps + warp_index()) * (kWarpSize * kWordsPerThread);
  uint32 words[kWordsPerThread];
  uint64 counts = 0;  // One scan serves the four rounds, whose counts fit 16 bits each.
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    words[i] = marks[first_word + i * kWarpSize + lane_index()];
    counts |= uint64(__popc(words[i])) << 16 * i;
  }
  const uint64 through = warp_scan(counts);
  const uint64 totals = from_lane(through, kWarpSize - 1);
  int before = scan_warps(int(totals * 0x0001000100010001ull >> 48))[0];

#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    const int listed = uint16(totals >> 16 * i);
    int end = uint16(through >> 16 * i);
    for_each_bit(words[i], [&](int bit) { list[slot(--end)] = lane_index() * 32 + bit; });
    __syncwarp();
    result.write(
        own.start + before, smaller(own.count - before, listed), own.part, own.parts,
        [&](uint32 entry) { return (first_word + i * kWarpSize) * 32 + list[slot(entry)]; });
    __syncwarp();
    before += listed;
  }
}

// The last launch of a search. Unless `size` is negative the result has that many points, and the
// grid may have further blocks to fill them. `count` may be null.
//
// Traffic   One read of the marks and one write of the result.
template <class Result, class T>
__device__ void expand(const uint32* marks, const int64* ends, Index tiles, const Divisor& parts,
                       Index size, T fill, const Result& result, int64* count) {
  if (const Index tile = parts.quotient(blockIdx.x); tile < tiles) {
    const int64 start = tile > 0 ? ends[tile - 1] : 0;
    const int marked = ends[tile] - start;
    const int wanted = size < 0 ? marked : clamp<int64>(size - start, 0, marked);
    const Stretch own = {tile, int(parts.remainder(blockIdx.x)), int(parts.value), start, wanted};
    marked <= kMostListed ? expand_list(marks, own, result) : expand_bits(marks, own, result);
  }
  if (size > 0) result.fill(ends[tiles - 1], size, fill);
  if (count != nullptr && blockIdx.x == 0 && threadIdx.x == 0) *count = ends[tiles - 1];
}

}  // namespace cukern
