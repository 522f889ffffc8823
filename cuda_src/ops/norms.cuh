// The mean and variance behind LayerNorm, and the mean square behind RMSNorm.
#pragma once

#include "ops/statistics.cuh"

namespace cukern {

template <class T, bool kCentred>
struct Normaliser {
  T scale, centre, gain, shift;
};

template <class T, bool kCentred>
__device__ T normalise(const Normaliser<T, kCentred>& row, T x) {
  if constexpr (!kCentred) return ieee::multiply(ieee::multiply(x, row.scale), row.gain);
  return ieee::multiply_add(ieee::multiply_add(x, row.scale, -row.centre), row.gain, row.shift);
}

// `Result` is the dtype for which they must be accurate.
template <class T, bool kCentred, class Result = T>
struct Moments {
  // The moments of `x * scale`. The scale is a power of two that keeps the squares in range. The
  // mean is `centre + offset`, left unsummed, so that it stays exact when it dwarfs the spread.
  struct Partial {
    T count, scale, centre, offset, variance;
  };

  T eps;

  // One pass about zero serves a row whose mean is small beside its spread, and a second pass,
  // about that mean, nearly every other. A sound row has the same bits after any further pass.
  template <class Tile, class Terms>
  __device__ auto measure(const Tile& tile, const Terms& terms) const {
    Array<Partial, Tile::kRows> rows;
#pragma unroll
    for (Partial& row : rows.item) row = {T(tile.chunk_width()), 1, 0, 0, 0};
    if (measure_deviations<Pass::kPlain>(tile, terms, rows)) return rows;
    if constexpr (kCentred) {
      recentre(rows);
      if (measure_deviations<Pass::kShifted>(tile, terms, rows)) return rows;
    }
    remeasure(tile, terms, rows);
    return rows;
  }

  template <class Group>
  __device__ static Partial merge(const Partial* chunks, Index count) {
    const auto over_chunks = [&](auto term, auto combine) {
      return reduce_partials<Group>(chunks, count, term, combine);
    };
    // The chunk with the largest values sets the scale, and the first one the centre.
    const T unit = over_chunks([](const Partial& c) { return inverse_of(c.scale); }, Largest{});
    Partial row = {0, inverse_of(unit), 0, 0, 0};
    const auto ratio = [&](const Partial& c) { return row.scale * inverse_of(c.scale); };
    const auto offset = [&](const Partial& c) {
      return kCentred ? fma(c.offset, ratio(c), fma(c.centre, ratio(c), -row.centre)) : 0;
    };
    row.count = over_chunks([](const Partial& c) { return c.count; }, Sum{});
    const T weight = inverse(row.count);
    if constexpr (kCentred) {
      row.centre = chunks[0].centre * ratio(chunks[0]);
      row.offset =
          weight * over_chunks([&](const Partial& c) { return c.count * offset(c); }, Sum{});
    }
    const auto squares = [&](const Partial& c) {
      const T distance = offset(c) - row.offset;
      return c.count * fma(distance, distance, c.variance * ratio(c) * ratio(c));
    };
    row.variance = weight * over_chunks(squares, Sum{});
    return row;
  }

  // A row that is `missing` normalises to NaN.
  __device__ Normaliser<T, kCentred> finish(const Partial& row, bool missing) const {
    const T gain = missing ? not_a_number<T>() : inverse_root(row.variance + scaled_eps(row));
    return {row.scale, row.centre, gain, -row.offset * gain};
  }

 private:
  // Variances between these bounds leave room for the sums that `merge` takes.
  static constexpr T kHuge = sizeof(T) == 4 ? 0x1p60 : 0x1p800;
  static constexpr T kTiny = 1 / kHuge;
  // How far from the centre a mean may lie, squared, in variances. Rounding errors grow with it.
  static constexpr T kReach = kMinifloat<Result> ? 16 : 0x1p-4;
  static constexpr int kMantissa = sizeof(T) == 4 ? 23 : 52;
  static constexpr Bits<T> kBias = sizeof(T) == 4 ? 127 : 1023;

  enum class Pass { kPlain, kShifted, kScaled };  // Over x, x - centre, or x * scale - centre.

  struct Deviations {
    T sum, squares;

    __device__ Deviations with(T deviation) const {
      return {kCentred ? sum + deviation : 0, fma(deviation, deviation, squares)};
    }

    __device__ Deviations operator+(const Deviations& other) const {
      return {kCentred ? sum + other.sum : 0, squares + other.squares};
    }
  };

  // Completes `rows` about their centres, and says whether that left all of the warp's sound. The
  // warps of a group see the same rows, so they agree.
  template <Pass kPass, class Tile, class Terms, class Rows>
  __device__ bool measure_deviations(const Tile& tile, const Terms& terms, Rows& rows) const {
    const auto add = [&](Deviations total, T x, int r) {
      if constexpr (kPass == Pass::kShifted) x = ieee::subtract(x, rows[r].centre);
      if constexpr (kPass == Pass::kScaled)
        x = ieee::multiply_add(x, rows[r].scale, -rows[r].centre);
      return total.with(x);
    };
    constexpr Fold kFold = kPass == Pass::kPlain     ? Fold::kOverZeros
                           : kPass == Pass::kShifted ? Fold::kPlain
                                                     : Fold::kRolled;
    const auto deviations = tile.template fold<Deviations, kFold>(terms, add, Sum{});
    bool sound = true;
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) {
      const T weight = inverse(rows[r].count);
      if constexpr (kCentred) rows[r].offset = deviations[r].sum * weight;
      rows[r].variance = fma(-rows[r].offset, rows[r].offset, deviations[r].squares * weight);
      sound &= is_sound(rows[r]);
    }
    return __all_sync(kWholeWarp, sound);
  }

  // Scales the rows whose squares leave the range, or whose centre is too coarse, and centres them
  // afresh: on zero, on the mean found so, then on the nearest T to the mean. `terms` is a copy
  // because the loops index it, which takes it out of registers.
  template <class Tile, class Terms, class Rows>
  __device__ void remeasure(const Tile& tile, Terms terms, Rows& rows) const {
    const auto peaks = Peak<T>{}.template measure<Fold::kRolled>(tile, terms);
#pragma unroll
    for (int r = 0; r < Tile::kRows; ++r) {
      if (!is_sound(rows[r])) rows[r] = {rows[r].count, scale_for(peaks[r]), 0, 0, 0};
    }
#pragma unroll 1
    for (int attempt = 1; !measure_deviations<Pass::kScaled>(tile, terms, rows); ++attempt) {
      if (attempt == (kCentred ? 3 : 1)) break;
      recentre(rows);
    }
  }

  template <class Rows>
  __device__ void recentre(Rows& rows) const {
#pragma unroll
    for (Partial& row : rows.item) row.centre += is_sound(row) ? 0 : row.offset;
  }

  __device__ bool is_sound(const Partial& row) const {
    const T floor = row.variance + ieee::multiply(eps, row.scale) * row.scale;
    if constexpr (!kCentred) return (row.variance < kHuge) & (floor >= kTiny);
    // Strictly less, because both sides may have underflowed.
    const bool is_centred = (row.offset * row.offset < kReach * row.variance) | (row.offset == 0);
    return (fma(row.centre, row.centre, row.variance) < kHuge) & (floor >= kTiny) & is_centred;
  }

  // A positive eps stays positive, so that a constant row gives zeros however large it is.
  __device__ T scaled_eps(const Partial& row) const {
    const T scaled = ieee::multiply(eps, row.scale) * row.scale;
    return is_nonzero(eps) ? larger(scaled, kSmallestNormal) : 0;
  }
  static constexpr T kSmallestNormal = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;

  // The power of two that brings the larger of a row's peak and sqrt(eps) near 1.
  __device__ T scale_for(Bits<T> peak) const {
    const Bits<T> root = is_nonzero(eps) ? ((magnitude_bits(eps) >> kMantissa) + kBias) / 2 : 0;
    const Bits<T> exponent = clamp<Bits<T>>(larger(peak >> kMantissa, root), 1, 2 * kBias - 1);
    return inverse_of(bit_cast<T>(exponent << kMantissa));
  }

  __device__ static T inverse_of(T power_of_two) {
    return bit_cast<T>((2 * kBias << kMantissa) - bit_cast<Bits<T>>(power_of_two));
  }

  // The hardware's estimate and a step of Newton's method, without a division's slow path.
  __device__ static T inverse(T count) {
    if constexpr (kSame<T, double>) {
      return 1 / count;
    } else {
      const float estimate = approx::reciprocal(count);
      return fma(estimate, fma(-count, estimate, 1.0f), estimate);
    }
  }

  // The hardware's estimate and, where that is finite and positive, a step of Newton's method.
  __device__ static T inverse_root(T x) {
    if constexpr (kSame<T, double>) {
      return rsqrt(x);
    } else {
      const float estimate = approx::rsqrt(x);
      const float refined = fma(0.5f * estimate, fma(-x * estimate, estimate, 1.0f), estimate);
      return refined > 0 ? refined : estimate;
    }
  }
};

}  // namespace cukern
