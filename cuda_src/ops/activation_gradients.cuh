// The backward pass of each function in activations.cuh: `g` times its derivative at `x`.
//
// At a kink the derivative is the one that PyTorch takes. At an infinity it is the limit.
#pragma once

#include "ops/activations.cuh"

namespace cukern {

// ---- Piecewise linear. A flat piece gives 0 even where `g` is not finite.

template <class T, class C = Compute<T>>
__device__ C threshold_gradient(C g, C x, C bound, C) {
  return ieee::less_equal(x, bound) ? 0 : g;
}

template <class T, class C = Compute<T>>
__device__ C relu_gradient(C g, C x) {
  return threshold_gradient<T, C>(g, x, 0, 0);
}

template <class T, class C = Compute<T>>
__device__ C leaky_relu_gradient(C g, C x, C slope) {
  return ieee::less(C(0), x) ? g : g * slope;
}

template <class T, class C = Compute<T>>
__device__ C hardtanh_gradient(C g, C x, C low, C high) {
  return ieee::less_equal(x, low) | ieee::less_equal(high, x) ? 0 : g;
}

template <class T, class C = Compute<T>>
__device__ C relu6_gradient(C g, C x) {
  return hardtanh_gradient<T, C>(g, x, 0, 6);
}

template <class T, class C = Compute<T>>
__device__ C hardshrink_gradient(C g, C x, C lambd) {
  return is_within(x, lambd) ? 0 : g;
}

template <class T, class C = Compute<T>>
__device__ C softshrink_gradient(C g, C x, C lambd) {
  return hardshrink_gradient<T>(g, x, lambd);
}

// ---- Rational

template <class T, class C = Compute<T>>
__device__ C hard_sigmoid_gradient(C g, C x) {
  return fabs(x) < 3 ? g * C(1.0 / 6) : 0;
}

template <class T, class C = Compute<T>>
__device__ C hard_swish_gradient(C g, C x) {
  const C inner = g * ((x + C(1.5)) * C(1.0 / 3));
  return x <= -3 ? 0 : x >= 3 ? g : inner;
}

template <class T, class C = Compute<T>>
__device__ C softsign_gradient(C g, C x) {
  constexpr C kUnderflows = sizeof(C) == 4 ? 0x1p125 : 0x1p1020;
  const C ratio = math::quotient<T>(1, 1 + smaller(C(fabs(x)), kUnderflows));
  return g * ratio * ratio;
}

// ---- Exponential

// The sigmoid and its slope, from exp(-|x|), so that neither tail cancels.
template <class T, class C = Compute<T>>
struct Logistic {
  C value, slope;

  __device__ explicit Logistic(C x) {
    const C decay = math::Exponential<T>(-fabs(x)).value();
    const C upper = math::quotient<T>(1, 1 + decay), lower = decay * upper;
    value = x > 0 ? upper : lower;
    slope = lower * upper;
  }
};

// For a factor whose cofactor vanishes at both infinities.
template <class C>
__device__ C bounded(C factor) {
  return fmin(fmax(factor, C(-0x1p16)), C(0x1p16));
}

template <class T, class C = Compute<T>>
__device__ C sigmoid_gradient(C g, C x) {
  return g * Logistic<T>(x).slope;
}

template <class T, class C = Compute<T>>
__device__ C silu_gradient(C g, C x) {
  const Logistic<T> logistic(x);
  return g * fma(bounded(x), logistic.slope, logistic.value);
}

template <class T, class C = Compute<T>>
__device__ C softplus_gradient(C g, C x, C beta) {
  return g * Logistic<T>(beta * x).value;
}

template <class T, class C = Compute<T>>
__device__ C log_sigmoid_gradient(C g, C x) {
  return softplus_gradient<T, C>(g, x, -1);
}

// With e = exp(x) and r = 1 / (e * (e + 2) + 2), it is e * r * (e + 2 + 4 * x * (e + 1) * r).
template <class T, class C = Compute<T>>
__device__ C mish_gradient(C g, C x) {
  x = smaller(x, C(math::kExpDwarfsOne));
  const C e = math::Exponential<T>(x).value();
  const C r = math::quotient<T>(1, fma(e, e + 2, C(2)));
  return g * (e * r * fma(4 * bounded(x), (e + 1) * r, e + 2));
}

template <class T, class C = Compute<T>>
__device__ C elu_gradient(C g, C x, C alpha) {
  const C negative = math::Exponential<T>(x).times(g * alpha);
  return ieee::less(C(0), x) ? g : negative;
}

template <class T, class C = Compute<T>>
__device__ C selu_gradient(C g, C x) {
  return elu_gradient<T>(g * C(1.0507009873554805), x, C(1.6732632423543772));
}

template <class T, class C = Compute<T>>
__device__ C celu_gradient(C g, C x, C alpha) {
  const C negative = math::Exponential<T>(celu_exponent<T>(x, alpha)).times(g);
  return x > 0 ? g : negative;
}

// tanh(|x|) = -m / (m + 2) for m = exp(-2 * |x|) - 1.
template <class T, class C = Compute<T>>
__device__ C tanhshrink_gradient(C g, C x) {
  const C m = math::Exponential<T>(-2 * fabs(x)).minus_one();
  const C ratio = math::quotient<T>(m, m + 2);
  return g * ratio * ratio;
}

// Phi(x) + x * phi(x). Its values at x and -x add up to 1.
template <class T, class C = Compute<T>>
__device__ C gelu_gradient(C g, C x) {
  const C size = smaller(C(fabs(x)), C(math::kNormalTailEnd<T>));
  const C density = math::Exponential<T>(C(-0.5) * size * size).times(C(0.3989422804014327));
  const C tail = fma(-size, density, math::times_normal_tail<T>(1, size));
  return g * (x > 0 ? 1 - tail : tail);
}

// x * sigmoid(z) for z = x * (a + b * x^2).
template <class T, class C = Compute<T>>
__device__ C gelu_tanh_gradient(C g, C x) {
  constexpr double kA = 1.5957691216057308, kB = 0.07135481627260025;
  const C near = bounded(x);
  const Logistic<T> logistic(x * math::polynomial(near * near, kA, kB));
  return g * fma(near * math::polynomial(near * near, kA, 3 * kB), logistic.slope, logistic.value);
}

}  // namespace cukern
