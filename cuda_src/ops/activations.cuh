// Activation functions.
#pragma once

#include "common/ieee.cuh"

namespace cukern {

template <class T>
__device__ Compute<T> relu(Compute<T> x) {
  return ieee::less(x, Compute<T>(0)) ? 0 : x;
}

template <class T>
__device__ Compute<T> hardtanh(Compute<T> x, Compute<T> low, Compute<T> high) {
  return ieee::less(x, low) ? low : ieee::less(high, x) ? high : x;
}

template <class T>
__device__ Compute<T> relu6(Compute<T> x) {
  return hardtanh<T>(x, 0, 6);
}

template <class T>
__device__ Compute<T> leaky_relu(Compute<T> x, Compute<T> slope) {
  return x < 0 ? x * slope : x;
}

template <class T>
__device__ Compute<T> threshold(Compute<T> x, Compute<T> limit, Compute<T> value) {
  return ieee::less_equal(x, limit) ? value : x;
}

template <class T>
__device__ Compute<T> hardshrink(Compute<T> x, Compute<T> lambd) {
  return ieee::less_equal(fabs(x), lambd) ? 0 : x;
}

template <class T>
__device__ Compute<T> softshrink(Compute<T> x, Compute<T> lambd) {
  return x - hardtanh<T>(x, -lambd, lambd);
}

template <class T>
__device__ Compute<T> hard_sigmoid(Compute<T> x) {
  return relu6<T>(x + 3) / 6;
}

template <class T>
__device__ Compute<T> hard_swish(Compute<T> x) {
  return x * hard_sigmoid<T>(x);
}

template <class T>
__device__ Compute<T> softsign(Compute<T> x) {
  return x / (1 + fabs(x));
}

template <class T>
__device__ Compute<T> sigmoid(Compute<T> x) {
  return 1 / (1 + exp(-x));
}

template <class T>
__device__ Compute<T> silu(Compute<T> x) {
  return x * sigmoid<T>(x);
}

template <class T>
__device__ Compute<T> softplus(Compute<T> x, Compute<T> beta) {
  return (relu<T>(beta * x) + log1p(exp(-fabs(beta * x)))) / beta;
}

template <class T>
__device__ Compute<T> log_sigmoid(Compute<T> x) {
  return softplus<T>(x, -1);
}

template <class T>
__device__ Compute<T> mish(Compute<T> x) {
  return x * tanh(softplus<T>(x, 1));
}

template <class T>
__device__ Compute<T> elu(Compute<T> x, Compute<T> alpha) {
  return x > 0 ? x : alpha * expm1(x);
}

template <class T>
__device__ Compute<T> celu(Compute<T> x, Compute<T> alpha) {
  return x > 0 ? x : alpha * expm1(x / alpha);
}

template <class T>
__device__ Compute<T> selu(Compute<T> x) {
  return Compute<T>(1.0507009873554805) * elu<T>(x, 1.6732632423543772);
}

template <class T>
__device__ Compute<T> tanhshrink(Compute<T> x) {
  return x - tanh(x);
}

template <class T>
__device__ Compute<T> gelu(Compute<T> x) {
  return x / 2 * erfc(x * Compute<T>(-0.7071067811865476));
}

template <class T>
__device__ Compute<T> gelu_tanh(Compute<T> x) {
  return x * sigmoid<T>(Compute<T>(1.5957691216057308) * (x + Compute<T>(0.044715) * x * x * x));
}

}  // namespace cukern
