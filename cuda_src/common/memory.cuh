// Loads and stores of one pack, of which the first `count` lanes are wanted.
//
// A store writes the wanted elements and nothing else. A load reads only aligned chunks that hold
// a wanted element: it may see their other bytes, but never another page. Unwanted lanes hold
// anything.
#pragma once

#include "common/pack.cuh"
#include "common/warp.cuh"

namespace cukern {

// How the elements of a pack lie in memory.
enum class Access {
  kAligned,   // Side by side, from a chunk boundary.
  kShifted,   // Side by side, from anywhere.
  kReversed,  // Side by side, last lane first.
  kUniform,   // All lanes are one element.
  kStrided,   // Any distance apart.
};

template <class T>
__device__ int misalignment(const T* pointer, int bytes) {
  return reinterpret_cast<uint64>(pointer) & (bytes - 1);
}

// How many elements lie before the next multiple of `kBytes`.
template <int kBytes, class T>
__device__ int elements_to_boundary(const T* pointer) {
  return uint32(-misalignment(pointer, kBytes)) % kBytes / sizeof(T);
}

// The bytes of `window` from `shift` on, for a shift below `kLimit`. Registers cannot be indexed,
// so whole words move by one conditional step per bit of the shift, and the rest by funnel shifts.
template <class Result, int kLimit, int kGrain, class Window>
__device__ Result shift_down(Window window, int shift) {
  Result result;
#pragma unroll
  for (int step = kLimit / 8; step >= larger(kGrain / 4, 1); step /= 2) {
#pragma unroll
    for (int i = 0; i < Window::kWords; ++i) {
      const uint32 further = window.word[smaller(i + step, Window::kWords - 1)];
      window.word[i] = shift & (4 * step) ? further : window.word[i];
    }
  }
#pragma unroll
  for (int i = 0; i < Result::kWords; ++i) {
    const uint32 next = i + 1 < Window::kWords ? window.word[i + 1] : 0;
    result.word[i] = kGrain < 4 ? __funnelshift_r(window.word[i], next, 8 * shift) : window.word[i];
  }
  return result;
}

// Lanes `begin` to `end` of the pack at any address: the aligned chunks around it, shifted down.
// It lies `step` elements, a whole number of packs, after `from`.
template <int kLanes, bool kAligned = false, bool kStreamed = false, class T>
__device__ Pack<T, kLanes> load_lanes(const T* from, int begin, int end, int step = 0) {
  using Result = Pack<T, kLanes>;
  using Chunk = typename Result::Chunk;
  constexpr int kChunkLanes = kLanes / Result::kChunks;
  const int shift = kAligned ? 0 : misalignment(from, sizeof(Chunk));
  const int lead = shift / sizeof(T);
  const T* boundary = reinterpret_cast<const T*>(reinterpret_cast<uint64>(from) - shift);
  const Chunk* chunks = reinterpret_cast<const Chunk*>(boundary + step);
  Pack<T, kLanes + (kAligned ? 0 : kChunkLanes)> window = {};
#pragma unroll
  for (int i = 0; i < Result::kChunks + !kAligned; ++i) {
    const bool reached = i == 0 || end > i * kChunkLanes - lead;
    const bool passed = begin > 0 && begin >= (i + 1) * kChunkLanes - lead;
    window.put(i, load_if<Chunk, kStreamed>(begin < end && reached && !passed, chunks + i));
  }
  if constexpr (kAligned) {
    return window;
  } else {
    return shift_down<Result, sizeof(Chunk), sizeof(T)>(window, shift);
  }
}

// One load per lane, from `from + offset(lane)`.
template <int kLanes, class T, class Offset>
__device__ Pack<T, kLanes> gather(const T* from, int count, Offset offset) {
  return assemble<T, kLanes>(
      [&](int lane) { return load_if<Bits<T>>(lane < count, from + offset(lane)); });
}

template <class T, int kLanes, class Offset>
__device__ void scatter(T* to, const Pack<T, kLanes>& pack, int begin, int end, Offset offset) {
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    store_if(lane >= begin && lane < end, to + offset(lane), pack.get(lane));
  }
}

// With `kOnce`, no other thread wants the pack. It is streamed if it shares no sector with a later
// load.
template <Access kAccess, int kLanes, bool kOnce = false, class T>
__device__ Pack<T, kLanes> load_pack(const T* from, Index stride, int count) {
  using Result = Pack<T, kLanes>;
  if constexpr (kAccess == Access::kAligned) {
    constexpr bool kStreamed = kOnce && Result::kChunks == 1;
    return load_lanes<kLanes, true, kStreamed>(from, 0, count);
  } else if constexpr (kAccess == Access::kShifted) {
    return load_lanes<kLanes>(from, 0, count);
  } else if constexpr (kAccess == Access::kReversed) {
    const Result pack = load_lanes<kLanes>(from - (kLanes - 1), kLanes - count, kLanes);
    return assemble<T, kLanes>([&](int lane) { return pack.get(kLanes - 1 - lane); });
  } else if constexpr (kAccess == Access::kUniform) {
    const Bits<T> bits = load_if<Bits<T>>(count > 0, from);
    return assemble<T, kLanes>([&](int) { return bits; });
  } else {
    return gather<kLanes>(from, count, [&](int lane) { return lane * stride; });
  }
}

// Lanes `begin` to `end` of the pack at an aligned address.
template <class T, int kLanes>
__device__ void store_aligned(T* to, const Pack<T, kLanes>& pack, int begin, int end) {
  using Chunk = typename Pack<T, kLanes>::Chunk;
  const bool whole = begin <= 0 && end >= kLanes;
#pragma unroll
  for (int i = 0; i < pack.kChunks; ++i) {
    store_if(whole, reinterpret_cast<Chunk*>(to) + i, pack.template get<Chunk>(i));
  }
  if (!whole && begin < end) scatter(to, pack, begin, end, [](int lane) { return lane; });
}

// A pack of one chunk at any address. Where the packs of neighbouring lanes adjoin, each lane
// writes the aligned chunk made of its neighbour's tail and its own head. The whole warp calls it.
template <class T, int kLanes>
__device__ void store_shifted(T* to, const Pack<T, kLanes>& pack, int count) {
  using Whole = Pack<T, kLanes>;
  using Window = Pack<T, 2 * kLanes>;
  using Chunk = typename Whole::Chunk;
  static_assert(Whole::kChunks == 1);

  const int previous = lane_index() - 1;
  const T* previous_end = from_lane(count == kLanes ? to + kLanes : nullptr, previous);
  const bool joins = previous >= 0 && count > 0 && previous_end == to;
  const bool is_joined = __ballot_sync(kWholeWarp, joins) >> lane_index() >> 1 & 1;

  const int head = elements_to_boundary<Whole::kBytes>(to);
  const auto boundary_chunk = [&](const Whole& low, const Whole& high) {
    Window window = {};
    window.put(0, low.template get<Chunk>(0));
    window.put(1, high.template get<Chunk>(0));
    return shift_down<Whole, Whole::kBytes, sizeof(T)>(window, head * sizeof(T));
  };
  const Whole first = boundary_chunk(from_lane(pack, previous), pack);
  store_aligned(to + head - kLanes, first, joins ? 0 : kLanes - head, kLanes - head + count);
  if (!is_joined) store_aligned(to + head, boundary_chunk(pack, pack), 0, count - head);
}

template <Access kAccess, class T, int kLanes>
__device__ void store_pack(T* to, Index stride, const Pack<T, kLanes>& pack, int count) {
  if constexpr (kAccess == Access::kAligned) {
    store_aligned(to, pack, 0, count);
  } else if constexpr (kAccess == Access::kShifted && Pack<T, kLanes>::kChunks == 1) {
    store_shifted(to, pack, count);
  } else {
    scatter(to, pack, 0, count, [&](int lane) { return lane * stride; });
  }
}

// Whole, aligned packs in shared memory.

template <int kLanes, class T>
__device__ Pack<T, kLanes> read_shared(const T* from) {
  Pack<T, kLanes> pack = {};
  using Chunk = typename Pack<T, kLanes>::Chunk;
#pragma unroll
  for (int i = 0; i < pack.kChunks; ++i) pack.put(i, aligned_as<const Chunk>(from)[i]);
  return pack;
}

template <class T, int kLanes>
__device__ void write_shared(T* to, const Pack<T, kLanes>& pack) {
  using Chunk = typename Pack<T, kLanes>::Chunk;
#pragma unroll
  for (int i = 0; i < pack.kChunks; ++i) aligned_as<Chunk>(to)[i] = pack.template get<Chunk>(i);
}

}  // namespace cukern
