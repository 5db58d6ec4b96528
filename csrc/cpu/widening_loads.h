// Vectors of any length, loaded from any element type.
#pragma once

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "cpu/simd.h"

namespace torchragged {

template <class A, int kCount>
struct LanesOf {
  typedef A Type __attribute__((vector_size(kCount * sizeof(A))));
};

template <class A, int kCount>
using Lanes = typename LanesOf<A, kCount>::Type;

template <int kCount, class A>
TR_HD auto load_lanes(const A* from) {
  Lanes<A, kCount> lanes;
  memcpy(&lanes, from, sizeof(lanes));
  return lanes;
}

template <int kCount>
TR_HD Lanes<float, kCount> load_lanes(const BFloat16* from) {
  const auto words =
      __builtin_convertvector(load_lanes<kCount>(&from->bits), Lanes<uint32_t, kCount>);
  return bit_cast<Lanes<float, kCount>>(words << 16);
}

template <int kCount>
TR_HD Lanes<float, kCount> load_lanes(const Half* from) {
#ifdef __F16C__
  if constexpr (kCount == 8) return _mm256_cvtph_ps(bit_cast<__m128i>(load_lanes<8>(&from->bits)));
#endif
#ifdef __AVX512F__
  if constexpr (kCount == 16) {
    return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(load_lanes<16>(&from->bits)));
  }
#endif
  float values[kCount];
  for (int lane = 0; lane < kCount; ++lane) values[lane] = static_cast<float>(from[lane]);
  return load_lanes<kCount>(values);
}

template <class A, class V>
TR_HD void store_lanes(A* to, V lanes) {
  memcpy(to, &lanes, sizeof(lanes));
}

}  // namespace torchragged
