// The row skeleton: a group of threads holds a row in registers and takes its statistics.
//
// A statistic (see ops/statistics.cuh) has a `Partial` that describes any stretch of a row, and
//
//   measure(tile, terms)           the partial of each of the thread's rows, over its block's chunk
//   merge<Group>(partials, count)  the partial of a row, from those of its chunks
#pragma once

#include "common/group.cuh"
#include "common/tile.cuh"
#include "skeletons/cluster.cuh"
#include "skeletons/slab.cuh"
#include "skeletons/staging.cuh"

namespace cukern {

// What it takes to hold one row.
enum class Scope {
  kWarp,     // A warp or part of one.
  kBlock,    // A block.
  kCluster,  // A cluster, whose blocks hold a chunk each and exchange partials in shared memory.
  kGrid,     // Any number of blocks. Each statistic takes a launch, and the stores one more.
};

struct TableShape {
  Index rows, pitch;
};

// Work      Each thread holds kPacks packs of its row, which kMembers threads of a warp share.
//           With kAcross, a pack's lanes are one column of kLanes rows instead.
// Requires  The row fits its scope. With kRagged unset, no pack is partly filled.
// Traffic   One read and one write of the row; with Scope::kGrid, one more read per statistic.
// Order     Sums are taken in an order that depends on `Config` and the block size alone.
template <class Config>
class RowTile : public TileBase<RowTile<Config>, Config::kLanes, Config::kPacks,
                                Config::kPackedRank, Config::kOuterRank> {
 public:
  static constexpr int kLanes = Config::kLanes;
  static constexpr int kPacks = Config::kPacks;
  static constexpr int kMembers = Config::kMembers;
  static constexpr bool kAcross = Config::kAcross;
  static constexpr Scope kScope = Config::kScope;

 private:
  static constexpr bool kChunked = kScope == Scope::kCluster || kScope == Scope::kGrid;
  static constexpr int kPackColumns = kAcross ? 1 : kLanes;
  static constexpr int kStep = kMembers * kPackColumns;  // From a thread's pack to its next.
  static constexpr int kWarpColumns = kStep * kPacks;

  // Packs of one element that every width of the class fills.
  static constexpr int kWholePacks = kLanes > 1 || kScope != Scope::kWarp || kAcross ? 0
                                     : kMembers == 1 ? kPacks * 2 / 3
                                                     : kPacks / 2;

  using Base = TileBase<RowTile, kLanes, kPacks, Config::kPackedRank, Config::kOuterRank>;
  using RowGroup = Group<kMembers, kAcross ? kWarpSize / kMembers : 1, kScope != Scope::kWarp,
                         Config::kMostThreads / kWarpSize>;

 public:
  static constexpr int kRows = kAcross ? kLanes : 1;  // How many rows a thread has a share in.
  using Strides = typename Base::Strides;

  struct Geometry {
    Shape<Config::kPackedRank> packed;
    Shape<Config::kOuterRank> outer;
    Divisor chunks;
  };

  // The tile numbered `number`. One past the last has no rows.
  __device__ explicit RowTile(const Geometry& geometry, Index number = blockIdx.x)
      : RowTile(geometry, first_row(geometry, number),
                kChunked ? geometry.chunks.remainder(number) : 0) {}

  // ---- Where the packs lie

  __device__ const auto& packed_shape() const { return geometry_.packed; }

  __device__ auto line(int pack) const {
    return geometry_.outer.unravel(kAcross ? column(pack) : row());
  }

  __device__ Run run(int pack) const {
    const bool exists = (kAcross ? column(pack) : row()) < geometry_.outer.size;
    return run_at<kLanes, Config::kRagged>(kAcross ? row() : column(0), kAcross ? 0 : pack * kStep,
                                           exists ? geometry_.packed.size : 0);
  }

  template <class Visit>
  __device__ void for_each_pack(Visit visit) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      // Where threads share a row by elements, the class of widths is wide, so skip empty packs.
      constexpr bool kSkips = kLanes == 1 && kMembers > 1;
      if (kSkips && pack % 2 == 0 && pack > kWholePacks && pack * kMembers >= width()) break;
      visit(pack);
    }
  }

  // ---- Operands

  template <Access kAccess, Route kRoute, class T>
  __device__ auto open(const T* data, const Strides& strides) const {
    if constexpr (kRoute == Route::kStaged) {
      const auto staging = stage(span_start(data, strides));
      staging.copy_in(span_start(data, strides));
      typename Base::template Held<T> values = {};
      for_each_pack([&](int pack) { values.pack[pack] = staging.read(pack * kStep); });
      return [values](int pack) { return values.pack[pack]; };
    } else {
      return Base::template open<kAccess, kRoute>(data, strides);
    }
  }

  template <Access, Route, class T>
  __device__ auto open(const T*, const Slab<Strides>& slab) const {
    return [this, own = slab.template row<T>(row()) + column(0)](int pack) {
      return run(pack).count > 0 ? read_shared<kLanes>(own + pack * kStep) : Pack<T, kLanes>{};
    };
  }

  // Starts an operand on its way to the L2 cache. It must lie as for Route::kStaged.
  template <class T>
  __device__ void prefetch(const T* data, const Strides& strides) const {
    constexpr int kSpacing = 128 / sizeof(T);  // A line.
    const T* own = span_start(data, strides) + lane_index() * kSpacing;
    const int left = span_size() - lane_index() * kSpacing;
#pragma unroll
    for (int step = 0; step < kWarpSize * kPacks * kLanes; step += kWarpSize * kSpacing) {
      prefetch_if(step < left, own + step);
    }
  }

  // The row of a table that this row's id names. An id outside the table reads nothing, and marks
  // the row as missing.
  template <Access kAccess, class T, class Id>
  __device__ auto open_table(const T* table, const Strides& strides, const TableShape& shape,
                             const Id* ids, const Strides& id_strides) {
    static_assert(!kAcross);
    const uint64 id = row_id(ids, id_strides);
    const bool exists = id < uint64(shape.rows);
    missing_ |= !exists;
    return Base::template open<kAccess, Route::kLinear>(table, strides, Index(id) * shape.pitch,
                                                        exists);
  }

  template <Access kAccess, Route kRoute, class T, class Source>
  __device__ void store(T* data, const Strides& strides, const Source& values) const {
    if constexpr (Config::kMeasuring >= 0) {
      return;
    } else if constexpr (kRoute == Route::kStaged) {
      const auto staging = stage(span_start(data, strides));
      this->drain(values, [&](int pack, const Pack<T, kLanes>& lanes) {
        if (columns_in(pack) > 0) staging.write(pack * kStep, lanes);
      });
      staging.copy_out(span_start(data, strides));
    } else if constexpr (kRoute == Route::kPerRow) {
      if (chunk_ == 0) {
        lead_each_row([&](int index, Index row) {
          store_if(true, data + row_offset(row, strides), values.pack[0].get(index));
        });
      }
    } else {
      Base::template store<kAccess, kRoute>(data, strides, values);
    }
  }

  template <Access, Route, class T, class Source>
  __device__ void store(T*, const Slab<Strides>& slab, const Source& values) const {
    T* own = slab.template row<T>(row()) + column(0);
    this->drain(values, [&](int pack, const Pack<T, kLanes>& lanes) {
      if (columns_in(pack) > 0) write_shared(own + pack * kStep, lanes);
    });
  }

  // ---- Statistics

  // The `kIndex`th statistic of the program, for each of the thread's rows. The scratch arrays pass
  // a partial for each chunk, and one for each row, to later launches.
  template <int kIndex, class Statistic, class Terms, class Partial = typename Statistic::Partial>
  __device__ auto measure(const Statistic& statistic, const Terms& terms,
                          void* chunk_scratch = nullptr, void* row_scratch = nullptr) const {
    Array<Partial, kRows> partials = {};
    if constexpr (kScope != Scope::kGrid) {
      partials = statistic.measure(*this, terms);
      if constexpr (kScope == Scope::kCluster) {
        const int blocks = geometry_.chunks.value;
        const Partial* all = Cluster::gather<kIndex>(partials[0], chunk_, blocks);
        partials[0] = Statistic::template merge<HalfWarp>(all, blocks);
      }
      if (Config::kMeasuring >= 0 && chunk_ == 0) {
        lead_each_row([&](int index, Index row) {
          static_cast<Partial*>(row_scratch)[row] = partials[index];
        });
      }
    } else if constexpr (kIndex == Config::kMeasuring) {
      partials = statistic.measure(*this, terms);
      lead_each_row([&](int index, Index row) {
        static_cast<Partial*>(chunk_scratch)[row * geometry_.chunks.value + chunk_] =
            partials[index];
      });
    } else if constexpr (kIndex < Config::kMeasuring || Config::kMeasuring < 0) {
#pragma unroll
      for (int index = 0; index < kRows; ++index) {
        partials[index] =
            static_cast<const Partial*>(row_scratch)[smaller(row() + index, rows() - 1)];
      }
    }

    Array<decltype(statistic.finish(partials[0], false)), kRows> results;
#pragma unroll
    for (int index = 0; index < kRows; ++index) {
      results[index] = statistic.finish(partials[index], missing_);
    }
    return [results](int lane) { return results[kAcross ? lane : 0]; };
  }

  // For each of the thread's rows, folds its chunk with `step(total, term, row)`, from `T{}`.
  template <class T, Fold kFold = Fold::kPlain, class Terms, class Step, class Combine>
  __device__ Array<T, kRows> fold(const Terms& terms, Step step, Combine combine) const {
    // Packs of one element go to several totals in turn: a long chain would pile up rounding
    // errors.
    constexpr int kChains = kLanes == 1 && !kAcross ? 3 : 1;
    constexpr bool kCleared = kFold == Fold::kOverZeros && Config::kRagged && kPackColumns > 1;
    if constexpr (kCleared) clear_excess(terms);
    Array<Array<T, kRows>, kChains> chains = {};
    const auto fold_pack = [&](int pack) {
      auto& totals = chains[pack % kChains];
      const auto term = terms(pack);
      const int count = kAcross ? run(pack).count : columns_in(pack);
      if constexpr (kAcross || kLanes == 1) {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) {
          const T next = step(totals[lane], term(lane), lane);
          if (count > 0) totals[lane] = next;
        }
      } else {
        T total = {};
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) {
          const T next = step(total, term(lane), 0);
          if (!Config::kRagged || kCleared || lane < count) total = next;
        }
        if (Config::kRagged || count > 0) totals[0] = combine(totals[0], total);
      }
    };
    if constexpr (kFold == Fold::kRolled) {
#pragma unroll 1
      for (int pack = 0; pack < kPacks; ++pack) fold_pack(pack);
    } else {
      for_each_pack(fold_pack);
    }
#pragma unroll
    for (int i = 1; i < kChains; ++i) chains[0][0] = combine(chains[0][0], chains[i][0]);
    return RowGroup::reduce(chains[0], [&](Array<T, kRows> a, const Array<T, kRows>& b) {
#pragma unroll
      for (int index = 0; index < kRows; ++index) a[index] = combine(a[index], b[index]);
      return a;
    });
  }

  // How many columns `fold` covers.
  __device__ Index chunk_width() const {
    const Index full = warp_count() * kWarpColumns;
    return kChunked ? smaller(width() - chunk_ * full, full) : width();
  }

 private:
  __device__ RowTile(const Geometry& geometry, Index warp_row, Index chunk)
      : geometry_(geometry),
        chunk_(chunk),
        warp_row_(warp_row),
        warp_column_(
            kScope == Scope::kWarp ? 0 : (chunk * warp_count() + warp_index()) * kWarpColumns) {}

  // The first row that the thread's warp has in the tile `number`.
  __device__ static Index first_row(const Geometry& geometry, Index number) {
    constexpr int kWarpRows = RowGroup::kSeats * kRows;
    if constexpr (kScope == Scope::kWarp) return (number * warp_count() + warp_index()) * kWarpRows;
    return (kChunked ? geometry.chunks.quotient(number) : number) * kWarpRows;
  }

  __device__ Index rows() const { return kAcross ? geometry_.packed.size : geometry_.outer.size; }
  __device__ Index width() const { return kAcross ? geometry_.outer.size : geometry_.packed.size; }
  __device__ Index row() const { return warp_row_ + RowGroup::seat() * kRows; }

  __device__ Index column(int pack) const {
    return warp_column_ + RowGroup::member() * kPackColumns + pack * kStep;
  }

  // How many lanes of a pack are within the width, whether or not the row exists.
  __device__ int columns_in(int pack) const {
    if (pack < kWholePacks) return kLanes;
    return run_at<kLanes, Config::kRagged>(column(0), pack * kStep, width()).count;
  }

  // Zeroes the lanes past the row's end, which most warps of a long row have none of.
  template <class T>
  __device__ void clear_excess(const Values<T, kLanes, kPacks>& values) const {
    if (columns_in(kPacks - 1) == kLanes) return;
    for_each_pack([&](int pack) { values.pack[pack].truncate(columns_in(pack)); });
  }

  __device__ Index row_offset(Index row, const Strides& strides) const {
    if constexpr (kAcross) {
      return dot(geometry_.packed.unravel(row), strides.packed);
    } else {
      return dot(geometry_.outer.unravel(row), strides.outer);
    }
  }

  template <class Id>
  __device__ uint64 row_id(const Id* ids, const Strides& strides) const {
    return Id(load_if<Bits<Id>>(row() < rows(), ids + row_offset(row(), strides)));
  }

  // Has one thread of the group call `visit(index, row)` for each of its rows.
  template <class Visit>
  __device__ void lead_each_row(Visit visit) const {
    if (RowGroup::member() != 0 || (kScope != Scope::kWarp && warp_index() != 0)) return;
#pragma unroll
    for (int index = 0; index < kRows; ++index) {
      if (row() + index < rows()) visit(index, row() + index);
    }
  }

  // Route::kStaged is for operands in which all that a warp holds is one contiguous span: a
  // stretch of one row, or several whole rows.

  template <class T>
  __device__ T* span_start(T* data, const Strides& strides) const {
    return data + row_offset(warp_row_, strides) + warp_column_;
  }

  __device__ int span_columns() const {
    return kScope == Scope::kWarp ? width() : clamp<Index>(width() - warp_column_, 0, kWarpColumns);
  }

  __device__ int span_size() const {
    return clamp<Index>(rows() - warp_row_, 0, RowGroup::kSeats) * span_columns();
  }

  template <class T>
  __device__ Staging<T, kLanes, kPacks> stage(const T* span) const {
    return {dynamic_shared() + warp_index() * Config::kStagingBytes, span, span_size(),
            RowGroup::seat() * span_columns() + RowGroup::member() * kPackColumns};
  }

  const Geometry& geometry_;
  Index chunk_, warp_row_, warp_column_;
  bool missing_ = false;
};

// Merges the partials of each row's chunks, after a launch with Scope::kGrid has measured them.
//
// Work      One `Group` for each row: a WholeBlock or a QuarterWarp.
template <class Statistic, class Group, class Partial = typename Statistic::Partial>
__device__ void merge_chunks(const void* chunk_scratch, Index rows, Index chunks,
                             void* row_scratch) {
  const Index row = Index(blockIdx.x) * (blockDim.x / Group::size()) + threadIdx.x / Group::size();
  const Partial* partials =
      static_cast<const Partial*>(chunk_scratch) + smaller(row, rows - 1) * chunks;
  const Partial merged = Statistic::template merge<Group>(partials, chunks);
  if (Group::rank() == 0 && row < rows) static_cast<Partial*>(row_scratch)[row] = merged;
}

}  // namespace cukern
