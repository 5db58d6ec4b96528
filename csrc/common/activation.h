// The activations that kernels apply before they store, for float and double. All keep a NaN.
#pragma once

#include <cmath>

#include "common/scalar.h"

namespace torchragged {

// In the order of ACTIVATIONS in python/torchragged/_ops/activation.py.
enum class Activation : int32_t {
  kNone,
  kRelu,
  kRelu6,
  kSigmoid,
  kSilu,
  kGelu,
  kHardswish,
  kCount
};

TR_HD double exponential(double x) { return exp(x); }
TR_HD double normal_cdf(double x) { return 0.5 * erfc(-0.7071067811865476 * x); }

#ifdef __CUDA_ARCH__
TR_HD float exponential(float x) { return expf(x); }
TR_HD float normal_cdf(float x) { return 0.5f + 0.5f * erff(0.70710678f * x); }
#else
// A call into libm would keep the loop around it from vectorising.
TR_HD float exponential(float x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const float shifted = x * 1.44269504f + kRounder;
  const float n = shifted - kRounder;
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, in two exact steps.
  const float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
  const float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * tail)));
  const float power = bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
  return x < -87.f ? 0.f : x > 88.f ? INFINITY : series * power;
}

// Abramowitz and Stegun 7.1.26, which is within 1e-7.
TR_HD float normal_cdf(float x) {
  const float z = fabsf(x) * 0.70710678f;
  const float t = 1 / (1 + 0.3275911f * z);
  const float high = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  const float tail =
      0.5f * t * (0.254829592f + t * (-0.284496736f + t * high)) * exponential(-z * z);
  return x < 0 ? tail : 1 - tail;
}
#endif

template <class A>
TR_HD A clamp_to_six(A x) {
  return x < 0 ? A(0) : x > 6 ? A(6) : x;
}

template <class A>
TR_HD A activate(A x, Activation activation) {
  switch (activation) {
    case Activation::kRelu:
      return x < 0 ? A(0) : x;
    case Activation::kRelu6:
      return clamp_to_six(x);
    case Activation::kSigmoid:
      return 1 / (1 + exponential(-x));
    case Activation::kSilu:
      return x / (1 + exponential(-x));
    case Activation::kGelu:
      return x * normal_cdf(x);
    case Activation::kHardswish:
      return x * clamp_to_six(x + 3) * (A(1) / 6);
    default:
      return x;
  }
}

// The gradient of `activate` at its input x, given the gradient of its output.
template <class A>
TR_HD A activation_grad(A grad, A x, Activation activation) {
  switch (activation) {
    case Activation::kRelu:
      return x <= 0 ? A(0) : grad;
    case Activation::kRelu6:
      return x <= 0 || x >= 6 ? A(0) : grad;
    case Activation::kSigmoid: {
      const A sigmoid = activate(x, Activation::kSigmoid);
      return grad * sigmoid * (1 - sigmoid);
    }
    case Activation::kSilu: {
      const A sigmoid = activate(x, Activation::kSigmoid);
      return grad * sigmoid * (1 + x * (1 - sigmoid));
    }
    case Activation::kGelu:
      return grad * (normal_cdf(x) + x * A(0.3989422804014327) * exponential(x * x * A(-0.5)));
    case Activation::kHardswish:
      return x <= -3 ? A(0) : x < 3 ? grad * (x * (A(1) / 3) + A(0.5)) : grad;
    default:
      return grad;
  }
}

}  // namespace torchragged
