// NumPy's ufuncs, for operands that are already in the type they are computed in. Each is named
// `<ufunc>_of`, so that it does not hide the math library's function of the same name.
#pragma once

#include "ops/arithmetic.cuh"

namespace cukern::ufunc {

template <class T>
constexpr bool kSigned = T(-1) < T(0);

// ---- Comparisons. The types differ only where one is int64 and the other uint64.

template <class A, class B>
__device__ bool less_of(A a, B b) {
  if constexpr (kFloat<A>) {
    return ieee::less(a, b);
  } else if constexpr (kSigned<A> == kSigned<B>) {
    return a < b;
  } else if constexpr (kSigned<A>) {
    return a < 0 || uint64(a) < b;
  } else {
    return b > 0 && a < uint64(b);
  }
}

template <class A, class B>
__device__ bool less_equal_of(A a, B b) {
  if constexpr (kFloat<A>) {
    return ieee::less_equal(a, b);
  } else {
    return !less_of(b, a);
  }
}

template <class A, class B>
__device__ bool equal_of(A a, B b) {
  if constexpr (kFloat<A>) {
    return ieee::equal(a, b);
  } else {
    return A(b) == a && (kSigned<A> == kSigned<B> || int64(a) >= 0);
  }
}

template <class A, class B>
__device__ bool not_equal_of(A a, B b) {
  return !equal_of(a, b);
}

template <class A, class B>
__device__ bool greater_of(A a, B b) {
  return less_of(b, a);
}

template <class A, class B>
__device__ bool greater_equal_of(A a, B b) {
  return less_equal_of(b, a);
}

// ---- Classes of numbers

template <class T>
__device__ bool isnan_of(T x) {
  return !equal_of(x, x);
}

template <class T>
__device__ bool isinf_of(T x) {
  return kFloat<T> && magnitude_bits(x) == magnitude_bits(infinity<Choose<kFloat<T>, T, float>>());
}

template <class T>
__device__ bool isfinite_of(T x) {
  return !isnan_of(x) && !isinf_of(x);
}

template <class T>
__device__ bool signbit_of(T x) {
  return bit_cast<Bits<T>>(x) != magnitude_bits(x);
}

// ---- Choices

template <class T>
__device__ T choice_of(bool first, T a, T b) {
  return first ? a : b;
}

template <class T>
__device__ T maximum_of(T a, T b) {
  return less_of(b, a) || isnan_of(a) ? a : b;
}

template <class T>
__device__ T minimum_of(T a, T b) {
  return less_of(a, b) || isnan_of(a) ? a : b;
}

template <class T>
__device__ T fmax_of(T a, T b) {
  return less_of(b, a) || isnan_of(b) ? a : b;
}

template <class T>
__device__ T fmin_of(T a, T b) {
  return less_of(a, b) || isnan_of(b) ? a : b;
}

// ---- Signs. Those of floats are set in the bits, which keeps subnormals.

template <class T>
__device__ T negative_of(T x) {
  if constexpr (kFloat<T>) {
    return bit_cast<T>(bit_cast<Bits<T>>(x) ^ ~(Bits<T>(-1) >> 1));
  } else {
    return T(-Wrapping<T>(x));
  }
}

template <class T>
__device__ T absolute_of(T x) {
  if constexpr (kFloat<T>) {
    return bit_cast<T>(magnitude_bits(x));
  } else {
    return less_of(x, T(0)) ? negative_of(x) : x;
  }
}

template <class T>
__device__ T copysign_of(T x, T sign) {
  return signbit_of(x) == signbit_of(sign) ? x : negative_of(x);
}

template <class T>
__device__ T sign_of(T x) {
  return isnan_of(x) ? x : T(int(less_of(T(0), x)) - int(less_of(x, T(0))));
}

// ---- Arithmetic

template <class T>
__device__ T add_of(T a, T b) {
  return add<T>(a, b);
}

template <class T>
__device__ T subtract_of(T a, T b) {
  if constexpr (kFloat<T>) {
    return ieee::subtract(a, b);
  } else {
    return add<T>(a, negative_of(b));
  }
}

template <class T>
__device__ T multiply_of(T a, T b) {
  return multiply<T>(a, b);
}

template <class T>
__device__ T square_of(T x) {
  return multiply<T>(x, x);
}

template <class T>
__device__ T divide_of(T a, T b) {
  return ieee::divide(a, b);
}

template <class T>
__device__ T reciprocal_of(T x) {
  return ieee::divide(T(1), x);
}

// The remainder that has the sign of `a`. An integer's by 0 is 0.
template <class T>
__device__ T fmod_of(T a, T b) {
  if constexpr (kFloat<T>) {
    return fmod(a, b);
  } else {
    return b == 0 || (kSigned<T> && b == T(-1)) ? 0 : a % b;
  }
}

// Whether a division by `b` that leaves `rest` was rounded up.
template <class T>
__device__ bool overshoots(T rest, T b) {
  return is_nonzero(rest) && less_of(rest, T(0)) != less_of(b, T(0));
}

// The remainder that has the sign of `b`.
template <class T>
__device__ T remainder_of(T a, T b) {
  const T rest = fmod_of(a, b);
  if constexpr (kFloat<T>) {
    if (!is_nonzero(rest)) return copysign_of(rest, b);
  }
  return overshoots(rest, b) ? add<T>(rest, b) : rest;
}

template <class T>
__device__ T floor_divide_of(T a, T b) {
  const T rest = fmod_of(a, b);
  if constexpr (kFloat<T>) {
    // Taking the remainder off first leaves a quotient that only rounding keeps from being whole.
    const T near = ieee::divide(ieee::subtract(a, rest), b) - overshoots(rest, b);
    const T whole = floor(near) + (near - floor(near) > T(0.5));
    return is_nonzero(b) ? copysign_of(whole, ieee::multiply(a, b)) : ieee::divide(a, b);
  } else {
    if (kSigned<T> && b == T(-1)) return negative_of(a);  // The least integer's would trap.
    return b == 0 ? 0 : a / b - overshoots(rest, b);
  }
}

template <class T>
__device__ T power_of(T base, T exponent) {
  if constexpr (kFloat<T>) {
    return pow(base, exponent);
  } else {
    T result = 1;
    for (Bits<T> rest = exponent; rest != 0; rest >>= 1, base = square_of(base)) {
      if (rest & 1) result = multiply<T>(result, base);
    }
    return result;
  }
}

// The library's may round the largest double up to infinity, however small the other side is.
template <class T>
__device__ T hypot_of(T a, T b) {
  const T longer = fmax(fabs(a), fabs(b));
  return fmin(fabs(a), fabs(b)) < longer * T(0x1p-30) ? longer : hypot(a, b);
}

// ---- Whole numbers. The comparisons see the subnormals that the library's functions take for 0.

template <class T>
__device__ T floor_of(T x) {
  if constexpr (kFloat<T>) {
    const T whole = floor(x);
    return less_of(x, whole) ? -1 : whole;
  } else {
    return x;
  }
}

template <class T>
__device__ T ceil_of(T x) {
  return negative_of(floor_of(negative_of(x)));
}

template <class T>
__device__ T trunc_of(T x) {
  if constexpr (kFloat<T>) {
    return trunc(x);
  } else {
    return x;
  }
}

// A float as an integer. C++ leaves one that does not fit undefined; here it saturates, and NaN
// gives 0.
template <class T, class From>
__device__ T truncate(From x) {
  constexpr T kGreatest = Bits<T>(-1) >> kSigned<T>;
  constexpr T kLeast = T(~kGreatest);
  return x >= From(kGreatest) ? kGreatest : x > From(kLeast) ? T(x) : isnan_of(x) ? 0 : kLeast;
}

// ---- Functions that are far from 0 at a subnormal. A value below 2^-100 is scaled by 2^24 first.
// Doubles too: the library's logarithms read the high word as a float, and CuPy has that flushed.

template <class T>
struct Lifted {
  bool is_tiny;
  T value;

  __device__ explicit Lifted(T x)
      : is_tiny(fabs(x) < T(0x1p-100)), value(is_tiny ? ieee::multiply(x, T(0x1p24)) : x) {}
};

template <class T>
__device__ T sqrt_of(T x) {
  const Lifted<T> lifted(x);
  return sqrt(lifted.value) * T(lifted.is_tiny ? 0x1p-12 : 1);
}

template <class T>
__device__ T cbrt_of(T x) {
  const Lifted<T> lifted(x);
  return cbrt(lifted.value) * T(lifted.is_tiny ? 0x1p-8 : 1);
}

template <class T>
__device__ T log_of(T x) {
  const Lifted<T> lifted(x);
  return log(lifted.value) - T(lifted.is_tiny ? 24 * 0.6931471805599453 : 0);
}

template <class T>
__device__ T log2_of(T x) {
  const Lifted<T> lifted(x);
  return log2(lifted.value) - T(lifted.is_tiny ? 24 : 0);
}

template <class T>
__device__ T log10_of(T x) {
  const Lifted<T> lifted(x);
  return log10(lifted.value) - T(lifted.is_tiny ? 24 * 0.3010299956639812 : 0);
}

}  // namespace cukern::ufunc
