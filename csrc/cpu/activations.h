// The activations of common/activation.h on whole vectors, in fewer instructions.
#pragma once

#include "common/activation.h"
#include "cpu/simd.h"

namespace torchragged {

using Floats = Vector<float>;

// Against a constant that it can see, GCC compares and blends in place of taking the maximum.
TR_HD Floats opaque(float bound) {
  Floats lanes = Floats{} + bound;
#if defined(__x86_64__) && !defined(TR_VECTOR_BYTES)
  asm("" : "+v"(lanes));
#endif
  return lanes;
}

// Both keep a NaN in x.
TR_HD Floats at_least(Floats x, float bound) { return opaque(bound) > x ? opaque(bound) : x; }
TR_HD Floats at_most(Floats x, float bound) { return opaque(bound) < x ? opaque(bound) : x; }

// The functions below take each step for several vectors, since one alone waits for its own steps.
#define TR_EACH TR_UNROLL for (int i = 0; i < kCount; ++i)

// Within 3e-7 of the result. It is infinite from 88.4 on, and 0 below -87.7.
template <int kCount>
TR_HD void exponentiate(Floats (&x)[kCount]) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Leaves the biased exponent in the low bits.
  Floats shifted[kCount], series[kCount];
  TR_EACH x[i] = at_least(at_most(x[i], 89), -88);
  TR_EACH shifted[i] = x[i] * 1.44269504f + kRounder;
  TR_EACH x[i] =
      x[i] - (shifted[i] - kRounder) * 0.693359375f + (shifted[i] - kRounder) * 2.12194440e-4f;
  TR_EACH series[i] = 0.0418978221f + x[i] * 0.00828929059f;
  TR_UNROLL for (const float term : {0.166676521f, 0.499991506f, 0.999999701f, 1.f}) {
    TR_EACH series[i] = term + x[i] * series[i];
  }
  TR_EACH x[i] = series[i] * bit_cast<Floats>(bit_cast<Vector<uint32_t>>(shifted[i]) << 23);
}

// With the formula of `normal_cdf`.
template <int kCount>
TR_HD void apply_gelu(Floats (&x)[kCount]) {
  Floats t[kCount], bell[kCount], tail[kCount];
  TR_EACH t[i] = bit_cast<Floats>(bit_cast<Vector<uint32_t>>(x[i]) & 0x7fffffffu);
  TR_EACH t[i] = 1 / (1 + 0.231641888f * t[i]);
  TR_EACH bell[i] = x[i] * x[i] * -0.5f;
  exponentiate(bell);
  TR_EACH tail[i] = -0.7265760135f + t[i] * 0.5307027145f;
  TR_UNROLL for (const float term : {0.7107068705f, -0.142248368f, 0.127414796f}) {
    TR_EACH tail[i] = term + t[i] * tail[i];
  }
  TR_EACH tail[i] *= t[i] * bell[i];
  TR_EACH x[i] *= x[i] < 0 ? tail[i] : 1 - tail[i];
}

template <Activation kActivation, int kCount>
TR_HD void apply(Floats (&x)[kCount]) {
  if constexpr (kActivation == Activation::kRelu) {
    TR_EACH x[i] = at_least(x[i], 0);
  } else if constexpr (kActivation == Activation::kRelu6) {
    TR_EACH x[i] = at_most(at_least(x[i], 0), 6);
  } else if constexpr (kActivation == Activation::kHardswish) {
    TR_EACH x[i] *= at_most(at_least(x[i] * (1 / 6.f) + 0.5f, 0), 1);
  } else if constexpr (kActivation == Activation::kGelu) {
    apply_gelu(x);
  } else if constexpr (kActivation != Activation::kNone) {
    Floats powers[kCount];
    TR_EACH powers[i] = -x[i];
    exponentiate(powers);
    TR_EACH x[i] = (kActivation == Activation::kSilu ? x[i] : Floats{} + 1) / (1 + powers[i]);
  }
}

// Activates whole vectors of values plus residual, which may be null, and returns their elements.
template <Activation kActivation, int kCount = 4>
TR_HD int64_t activate_vectors(float* values, const float* residual, int64_t count,
                               int64_t done = 0) {
  constexpr int64_t kWidth = kLanes<float>;
  for (; done + kCount * kWidth <= count; done += kCount * kWidth) {
    Floats x[kCount];
    TR_EACH x[i] = load(values + done + i * kWidth);
    if (residual) {
      TR_EACH x[i] += load(residual + done + i * kWidth);
    }
    apply<kActivation>(x);
    TR_EACH store(values + done + i * kWidth, x[i]);
  }
  if constexpr (kCount == 1)
    return done;
  else
    return activate_vectors<kActivation, kCount / 2>(values, residual, count, done);
}

#undef TR_EACH

}  // namespace torchragged
