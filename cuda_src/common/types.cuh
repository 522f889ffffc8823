// Element types and the few traits that kernels need. NVRTC compiles these in no time, whereas
// <cuda/std/type_traits> alone would add half a second to every kernel.
//
// The generated source declares `Index`, the signed type of every extent, stride and offset.
#pragma once

namespace cukern {

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;

// Storage formats. Arithmetic on them happens in float: see `Compute`.
struct Half {
  uint16 bits;
};
struct BFloat16 {
  uint16 bits;
};
struct Float8 {  // e4m3fn
  uint8 bits;
};

template <class T>
struct Complex {
  T real, imag;
};

struct alignas(16) Bits128 {
  uint32 word[4];
};

template <class T, int kSize>
struct Array {
  T item[kSize];
  __device__ T& operator[](int i) { return item[i]; }
  __device__ const T& operator[](int i) const { return item[i]; }
};

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Choose = typename Choice<kFirst, First, Second>::Type;

template <class A, class B>
constexpr bool kSame = false;
template <class T>
constexpr bool kSame<T, T> = true;

template <class T>
constexpr bool kMinifloat = kSame<T, Half> || kSame<T, BFloat16> || kSame<T, Float8>;
template <class T>
constexpr bool kFloat = kMinifloat<T> || kSame<T, float> || kSame<T, double>;

// The type in which values stored as `T` are computed.
template <class T>
using Compute = Choose<kMinifloat<T>, float, T>;

template <int kBytes>
using Unsigned = Choose<
    kBytes == 1, uint8,
    Choose<kBytes == 2, uint16, Choose<kBytes == 4, uint32, Choose<kBytes == 8, uint64, Bits128>>>>;

// The unsigned type as wide as `T`.
template <class T>
using Bits = Unsigned<sizeof(T)>;

template <class To, class From>
__device__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
__device__ constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
__device__ constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
__device__ constexpr T clamp(T x, T low, T high) {
  return smaller(larger(x, low), high);
}

// The bits of |x|. They order as the magnitudes do, with NaN above infinity.
template <class T>
__device__ Bits<T> magnitude_bits(T x) {
  return bit_cast<Bits<T>>(x) & (Bits<T>(-1) >> 1);
}

template <class T>
__device__ T infinity() {
  return T(bit_cast<float>(0x7f800000u));
}

template <class T>
__device__ T not_a_number() {
  return T(bit_cast<float>(0x7fc00000u));
}

}  // namespace cukern
