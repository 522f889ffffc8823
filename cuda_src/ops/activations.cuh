// Activation functions. Each takes the dtype `T` in which its result will be stored.
//
// None branches: both sides of a choice are computed before it. Comparisons are written so that a
// NaN takes the side that passes it on.
#pragma once

#include "ops/activations_math.cuh"

namespace cukern {

// ---- Piecewise linear. These see and keep subnormals.

template <class T>
__device__ Compute<T> threshold(Compute<T> x, Compute<T> bound, Compute<T> value) {
  return ieee::less_equal(x, bound) ? value : x;
}

template <class T>
__device__ Compute<T> relu(Compute<T> x) {
  return threshold<T>(x, 0, 0);
}

template <class T>
__device__ Compute<T> leaky_relu(Compute<T> x, Compute<T> slope) {
  // With no slope, the limit at -inf is 0 and not their product.
  const Compute<T> leak = ieee::equal(slope, Compute<T>(0)) ? 0 : ieee::multiply(x, slope);
  return ieee::less(x, Compute<T>(0)) ? leak : x;
}

template <class T>
__device__ Compute<T> hardtanh(Compute<T> x, Compute<T> low, Compute<T> high) {
  x = ieee::less(x, low) ? low : x;
  return ieee::less(high, x) ? high : x;
}

template <class T>
__device__ Compute<T> relu6(Compute<T> x) {
  return hardtanh<T>(x, 0, 6);
}

// |x| <= bound. Both fabs and negation would flush a subnormal.
template <class C>
__device__ bool is_within(C x, C bound) {
  return ieee::less_equal(x, bound) & ieee::less_equal(ieee::subtract(C(0), bound), x);
}

template <class T>
__device__ Compute<T> hardshrink(Compute<T> x, Compute<T> lambd) {
  return is_within(x, lambd) ? 0 : x;
}

template <class T>
__device__ Compute<T> softshrink(Compute<T> x, Compute<T> lambd) {
  const Compute<T> shrunk = ieee::subtract(x, copysign(lambd, x));
  return is_within(x, lambd) ? 0 : shrunk;
}

// ---- Rational

// For a factor whose cofactor vanishes at -inf, so that the product is 0 there and not NaN.
template <class C>
__device__ C bounded_below(C factor) {
  return larger(factor, C(-0x1p16));
}

template <class T>
__device__ Compute<T> hard_sigmoid(Compute<T> x) {
  return clamp<Compute<T>>(x + 3, 0, 6) * Compute<T>(1.0 / 6);
}

template <class T>
__device__ Compute<T> hard_swish(Compute<T> x) {
  return bounded_below(x) * hard_sigmoid<T>(x);
}

template <class T>
__device__ Compute<T> softsign(Compute<T> x) {
  const Compute<T> ratio = math::quotient<T>(x, 1 + fabs(x));
  return fabs(x) > 0x1p60f ? copysign(Compute<T>(1), x) : ratio;
}

// ---- Exponential

template <class T>
__device__ Compute<T> sigmoid(Compute<T> x) {
  if constexpr (kMinifloat<T>) {
    return math::times_sigmoid<T>(1, x);
  } else {  // With one division and no product after it, rounding cannot take it past 1.
    const T exp_x = math::Exponential<T>(smaller(x, T(math::kExpDwarfsOne))).value();
    return math::quotient<T>(exp_x, 1 + exp_x);
  }
}

template <class T>
__device__ Compute<T> silu(Compute<T> x) {
  return math::times_sigmoid<T>(bounded_below(x), x);
}

// (max(z, 0) + log(1 + exp(-|z|))) / beta, for z = beta * x.
template <class T>
__device__ Compute<T> softplus(Compute<T> x, Compute<T> beta) {
  const Compute<T> z = beta * x;
  const math::Exponential<T> decay(-fabs(z));
  const Compute<T> ratio = math::log1p_ratio<T>(decay.value());
  return (z > 0 ? x : 0) + decay.times(ratio * math::quotient<T>(1, beta));
}

template <class T>
__device__ Compute<T> log_sigmoid(Compute<T> x) {
  return softplus<T>(x, -1);
}

// tanh(softplus(x)) = e * (e + 2) / (e * (e + 2) + 2) for e = exp(x), and nothing in it cancels.
template <class T>
__device__ Compute<T> mish(Compute<T> x) {
  const math::Exponential<T> exp_x(x);
  const Compute<T> e = exp_x.value();
  const Compute<T> ratio = math::quotient<T>(e + 2, fma(e, e + 2, Compute<T>(2)));
  const Compute<T> product = exp_x.times(bounded_below(x) * ratio);
  return x > math::kExpDwarfsOne / 2 ? x : product;
}

// Below this, exp(x) - 1 is x even in a double.
constexpr float kLinearBelow = 0x1p-60f;

template <class T>
__device__ Compute<T> elu(Compute<T> x, Compute<T> alpha) {
  const Compute<T> expm1_x = math::Exponential<T>(x).minus_one();
  // A large alpha would magnify the loss of a subnormal x.
  const Compute<T> negative = ieee::multiply(alpha, x > -kLinearBelow ? x : expm1_x);
  return ieee::less(Compute<T>(0), x) ? x : negative;
}

template <class T>
__device__ Compute<T> selu(Compute<T> x) {
  return Compute<T>(1.0507009873554805) * elu<T>(x, Compute<T>(1.6732632423543772));
}

// x / alpha for a negative x, cut off where its exponential is zero or infinite anyway.
template <class T>
__device__ Compute<T> celu_exponent(Compute<T> x, Compute<T> alpha) {
  constexpr Compute<T> kLimit = math::Exponential<T>::kHighest;
  const Compute<T> ratio = math::quotient<T>(x, alpha);
  return x <= -kLimit * fabs(alpha) ? copysign(kLimit, -alpha) : ratio;
}

template <class T>
__device__ Compute<T> celu(Compute<T> x, Compute<T> alpha) {
  const Compute<T> z = celu_exponent<T>(x, alpha);
  const math::Exponential<T> exp_z(z);
  const Compute<T> bounded = alpha * exp_z.minus_one();
  const Compute<T> growing = exp_z.times(alpha);  // With a negative alpha.
  const Compute<T> negative = z > math::kExpDwarfsOne ? growing : bounded;
  return x > 0 || fabs(z) < kLinearBelow ? x : negative;  // A tiny z may have underflowed.
}

// From 1 on, x - tanh(x) = (x - 1) + 2 * sigmoid(-2 * x), a sum of positive terms.
template <class T>
__device__ Compute<T> tanhshrink(Compute<T> x) {
  const Compute<T> size = fabs(x);
  const Compute<T> inner = math::tanh_shortfall_ratio<T>(x * x) * (x * x) * x;
  const Compute<T> decay = math::Exponential<T>(-2 * size).value();
  const Compute<T> outer = fma(Compute<T>(2), math::quotient<T>(decay, 1 + decay), size - 1);
  return size < 1 ? inner : copysign(outer, x);
}

// x * Phi(x) = relu(x) - |x| * Phi(-|x|), which keeps the tail that 1 + erf would cancel.
template <class T>
__device__ Compute<T> gelu(Compute<T> x) {
  const Compute<T> size = fmin(fabs(x), Compute<T>(math::kNormalTailEnd<T>));
  return relu<T>(x) - math::times_normal_tail<T>(size, size);
}

// (1 + tanh(u)) / 2 = sigmoid(2 * u), for u = sqrt(2 / pi) * (x + 0.044715 * x^3).
template <class T>
__device__ Compute<T> gelu_tanh(Compute<T> x) {
  const Compute<T> twice_u = x * math::polynomial(x * x, 1.5957691216057308, 0.07135481627260025);
  return math::times_sigmoid<T>(bounded_below(x), twice_u);
}

}  // namespace cukern
