// The elementary functions that activations are made of, as accurate as the dtype `T` needs.
//
// For a minifloat they use the special-function unit, and their relative error stays near 2^-14: an
// eighth of float16's ulp. For float and double they are fused multiply-adds, good to an ulp or two
// on any GPU and on the simulator, with no branch to keep a thread's elements from interleaving.
//
// A fit's comment names its function, its interval, and its worst relative error in each variant.
// Those in float are minimax (Remez). Those in double are least squares on Chebyshev nodes, with
// coefficients fixed one at a time and the rest refitted. The hexadecimal ones were fixed at 21
// bits, which an instruction can hold: any other double costs two more instructions to load.
#pragma once

#include "common/ieee.cuh"

namespace cukern::math {

// By Horner's rule. The coefficients start with the constant term.
template <class C, class... Higher>
__device__ C polynomial(C x, double constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return C(constant);
  } else {
    return fma(polynomial(x, higher...), x, C(constant));
  }
}

// a / b by Newton's method, without the branch that IEEE division has for extreme values.
//
// Requires  b and 1 / b are normal, and a / b is finite.
template <class T>
__device__ Compute<T> quotient(Compute<T> a, Compute<T> b) {
  Compute<T> reciprocal = approx::reciprocal(b);
  if constexpr (kSame<T, double>)
    reciprocal = fma(fma(-reciprocal, b, 1.0), reciprocal, reciprocal);
  const Compute<T> rough = a * reciprocal;
  return kMinifloat<T> ? rough : fma(fma(-rough, b, a), reciprocal, rough);
}

constexpr double kLog2E = 1.4426950408889634;
constexpr double kLn2 = 0.6931471805599453;

// exp(x), held as two factors of about its square root. It thus has twice the usual range, and
// `times` underflows or overflows only where the whole product does.
//
// Requires  x <= kHighest, or NaN. Any other x gives garbage, but harmlessly.
template <class T, bool = kMinifloat<T>>
class Exponential {
  static constexpr bool kSingle = kSame<T, float>;
  static constexpr int kMantissa = kSingle ? 23 : 52;
  static constexpr int kBias = kSingle ? 127 : 1023;
  static constexpr T kLowest = -2 * kBias * kLn2;  // Here both factors are zero,

 public:
  static constexpr T kHighest = (2 * kBias + 1) * kLn2;  // and here one is infinite.

  // x = n * ln(2) + r, for a whole n.
  __device__ explicit Exponential(T x) {
    constexpr T kRounder = 3 * T(1ull << (kMantissa - 1));  // Its ulp is 1.
    constexpr T kLn2Rest = kSingle ? -1.9046543e-09 : 2.3190468138462996e-17;
    x = larger(x, T(kLowest));
    const T rounded = fma(x, T(kLog2E), kRounder);
    const T minus_n = kRounder - rounded;
    const int n = int(bit_cast<Bits<T>>(rounded) - bit_cast<Bits<T>>(T(kRounder)));
    const T r = fma(minus_n, kLn2Rest, fma(minus_n, T(kLn2), x));
    expm1_r_ = fma(r * r, series(r), r);
    low_ = power_of_two(n >> 1);
    high_ = power_of_two(n - (n >> 1));
  }

  __device__ T value() const { return head() * high_; }
  __device__ T times(T factor) const { return factor * head() * high_; }

  // exp(x) - 1, while exp(x) is well within the usual range.
  __device__ T minus_one() const { return fma(expm1_r_, low_ * high_, low_ * high_ - 1); }

 private:
  // (exp(r) - 1 - r) / r^2 for |r| <= 0.3467: 2.8e-8 and 5.9e-17, relative to exp(r) - 1.
  __device__ static T series(T r) {
    if constexpr (kSingle) {
      return polynomial(r, 0.5, 0.16666578, 0.041666854, 0.008363162, 0.0013901299);
    } else {
      return polynomial(r, 0.5, 0.166666666666665, 0.04166666666660042, 0.00833333333343145,
                        0.0013888888925474474, 0.00019841269635861768, 0x1.a019bp-16, 0x1.71dedp-19,
                        0x1.28987p-22, 0x1.ade49p-26);
    }
  }

  __device__ static T power_of_two(int n) { return bit_cast<T>(Bits<T>(n + kBias) << kMantissa); }
  __device__ T head() const { return fma(expm1_r_, low_, low_); }

  T expm1_r_, low_, high_;  // exp(x) = (1 + expm1_r_) * low_ * high_
};

template <class T>
class Exponential<T, true> {
 public:
  static constexpr float kHighest = 256 * kLn2;

  __device__ explicit Exponential(float x) : x_(x), root_(approx::exp2(x * float(kLog2E / 2))) {}

  __device__ float value() const { return root_ * root_; }
  __device__ float times(float factor) const { return factor * root_ * root_; }

  // Near zero, the subtraction would leave little but the error of exp2.
  __device__ float minus_one() const {
    const float series = fma(0.5f * x_, x_, x_);
    const float difference = fma(root_, root_, -1.0f);
    return fabs(x_) < 0x1p-6f ? series : difference;
  }

 private:
  float x_, root_;
};

// Past this, 1 + exp(x) is exp(x) even in a double.
constexpr float kExpDwarfsOne = 40;

// factor / (1 + exp(-x)), where the factor is finite unless x is large.
template <class T>
__device__ Compute<T> times_sigmoid(Compute<T> factor, Compute<T> x) {
  if constexpr (kMinifloat<T>) {
    return quotient<T>(factor, 1 + approx::exp2(x * float(-kLog2E)));
  } else {
    const Exponential<T> exp_x(x);
    const T product = exp_x.times(quotient<T>(factor, 1 + exp_x.value()));
    return x > kExpDwarfsOne ? factor : product;
  }
}

// log(1 + x) / x on [0, 1]: 6.7e-5, 3.5e-8 and 2.9e-17, with the value at 0 pinned.
template <class T>
__device__ Compute<T> log1p_ratio(Compute<T> x) {
  if constexpr (kMinifloat<T>) {
    return polynomial(x, 1.0, -0.49777445, 0.30922455, -0.16136271, 0.043106087);
  } else if constexpr (kSame<T, float>) {
    return polynomial(x, 1.0, -0.4999993, 0.33330512, -0.24958588, 0.19695404, -0.15355407,
                      0.106805734, -0.057664618, 0.020204676, -0.0033184928);
  } else {
    return polynomial(x, 1.0, -0.4999999999999915, 0.33333333333210097, -0.24999999992746685,
                      0.1999999976884497, -0.1666666212678639, 0.14285654646591062,
                      -0.124994452062176, 0.11107303146460991, -0.09980121537047994,
                      0.0901015704476106, -0x1.4ab05p-4, 0.07019934552982227, -0x1.d50d8p-5,
                      0.04200272172537093, -0x1.b1a04p-6, 0x1.bf137p-7, -0x1.64be9p-8,
                      0x1.99264p-10, -0x1.2a09dp-12, 0x1.9c61p-16);
  }
}

// (x - tanh(x)) / x^3, given x^2, on [0, 1]: 8.7e-6, 8.3e-8 and 5.5e-17.
template <class T>
__device__ Compute<T> tanh_shortfall_ratio(Compute<T> square) {
  if constexpr (kMinifloat<T>) {
    return polynomial(square, 0.33333045, -0.13318785, 0.05275398, -0.018141115, 0.0036524306);
  } else if constexpr (kSame<T, float>) {
    return polynomial(square, 0.33333334, -0.1333331, 0.053963423, -0.021829585, 0.00869795,
                      -0.0032069532, 0.00092360895, -0.00014282389);
  } else {
    return polynomial(square, 0.3333333333333333, -0.13333333333332956, 0.05396825396801083,
                      -0.02186948852860895, 0.008863235398827987, -0.0035921266308277418,
                      0.0014558244000439661, -0.0005899780676022791, 0.0002389534191401925,
                      -0x1.948fep-14, 0x1.41f01p-15, -0x1.e9adcp-17, 0x1.4e16dp-18, -0x1.70f61p-20,
                      0x1.193c3p-22, -0x1.acfd7p-26);
  }
}

// Past this, the normal distribution's tail and density underflow.
template <class T>
constexpr float kNormalTailEnd = kSame<T, double> ? 40 : 15;

// Phi(-x) * exp(x^2 / 2) on [0, kNormalTailEnd]: 5.4e-9 and 2.2e-17, with the value at 0 pinned.
// Errors are divided by 1 + x^2 / 4, because one ulp of x moves the tail by about x^2 ulp.
template <class T>
__device__ T scaled_normal_tail(T x) {
  if constexpr (kSame<T, float>) {
    return quotient<T>(
        polynomial(x, 0.5, 0.42373666, 0.17245321, 0.037000585, 0.0035777823),
        polynomial(x, 1.0, 1.645358, 1.1577109, 0.44101006, 0.09275807, 0.008967933));
  } else {
    return quotient<T>(
        polynomial(x, 0.5, 0.7591411509024972, 0.5713302800367812, 0.27315789867019374,
                   0.09046274709951237, 0.02141913400786185, 0.00362313170965637,
                   0.0004232982554817561, 3.119032521771731e-05, 1.1175149490882176e-06),
        polynomial(x, 1.0, 2.3161668626078584, 2.4906943399916366, 0x1.a4381p+0, 0.7363014887934791,
                   0.23568193448265168, 0x1.c0792p-5, 0x1.2c27ep-7, 0x1.16e1fp-10, 0x1.47ebep-14,
                   0x1.77f85p-19));
  }
}

// factor * Phi(-x), for x in [0, kNormalTailEnd].
template <class T>
__device__ Compute<T> times_normal_tail(Compute<T> factor, Compute<T> x) {
  if constexpr (kMinifloat<T>) {
    // log2(Phi(-x)) on [0, 13], pinned at 0, for an error in Phi of 5.6e-5 * (1 + (x / 8)^6): only
    // bfloat16 reaches far, and it has fewer digits. From 13 on, exp2 flushes to zero.
    return factor *
           approx::exp2(polynomial(x, -1.0, -1.1505756, -0.46010777, -0.052632302, 0.008035974,
                                   -0.0008564003, 5.886311e-05, -2.316845e-06, 3.938272e-08));
  } else {
    return Exponential<T>(T(-0.5) * x * x).times(factor * scaled_normal_tail(x));
  }
}

}  // namespace cukern::math
