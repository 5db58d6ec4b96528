// The activations of common/activation.h on whole vectors, which the compiler does not find.
#pragma once

#include "common/activation.h"
#include "cpu/simd.h"

namespace torchragged {

using Floats = Vector<float>;

// Both keep a NaN in x.
TR_HD Floats at_least(Floats x, float bound) { return x < bound ? Floats{} + bound : x; }
TR_HD Floats at_most(Floats x, float bound) { return x > bound ? Floats{} + bound : x; }

// Within 3e-7 of the result. It is infinite from 88.4 on, and 0 below -87.7.
TR_HD Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Leaves the biased exponent in the low bits.
  x = at_least(at_most(x, 89), -88);
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Floats power = bit_cast<Floats>(bit_cast<Vector<uint32_t>>(shifted) << 23);
  const Floats tail = 0.166676521f + r * (0.0418978221f + r * 0.00828929059f);
  return power * (1 + r * (0.999999701f + r * (0.499991506f + r * tail)));
}

// As the scalar one.
TR_HD Floats normal_cdf(Floats x) {
  const Floats size = bit_cast<Floats>(bit_cast<Vector<uint32_t>>(x) & 0x7fffffffu);
  const Floats t = 1 / (1 + 0.231641888f * size);
  const Floats high = 0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f);
  const Floats tail =
      t * (0.127414796f + t * (-0.142248368f + t * high)) * exponential(x * x * -0.5f);
  return x < 0 ? tail : 1 - tail;
}

template <Activation kActivation>
TR_HD Floats activated(Floats x) {
  switch (kActivation) {
    case Activation::kRelu:
      return at_least(x, 0);
    case Activation::kRelu6:
      return at_most(at_least(x, 0), 6);
    case Activation::kSigmoid:
      return 1 / (1 + exponential(-x));
    case Activation::kSilu:
      return x / (1 + exponential(-x));
    case Activation::kGelu:
      return x * normal_cdf(x);
    case Activation::kHardswish:
      return x * at_most(at_least(x * (1 / 6.f) + 0.5f, 0), 1);
    default:
      return x;
  }
}

}  // namespace torchragged
