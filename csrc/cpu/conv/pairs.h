// AVX-512 can multiply two pairs of bfloat16 and add both products to a float32 sum, at twice the
// rate of float32. A pair has a float's size, and goes through the float32 tables as one element.
#pragma once

#include "cpu/conv/pass.h"

namespace torchragged::conv {

#ifdef __AVX512F__
template <class A>
constexpr bool kMayBePairs = std::is_same_v<A, float>;

// In assembly, so that the rest of the library still runs on any AVX-512.
TR_HD Vector<float> add_pair_products(Vector<float> sums, float left, Vector<float> right) {
  const auto lefts = Vector<uint32_t>{} + bit_cast<uint32_t>(left);
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(lefts), "v"(right));
  return sums;
}

// Unless it is forced, only where the instruction is known to gain.
inline bool multiplies_pairs(bool forced) {
  return __builtin_cpu_supports("avx512bf16") && (forced || __builtin_cpu_is("amd"));
}
#else
template <class A>
constexpr bool kMayBePairs = false;

Vector<float> add_pair_products(Vector<float> sums, float left, Vector<float> right);

inline bool multiplies_pairs(bool) { return false; }
#endif

// For a matrix product. The option "conv_pairs" decides if it is 1 or -1.
inline bool takes_pairs(const Context& context, const Pass& pass) {
  if (pass.dtype != Dtype::kBFloat16 || pass.inputs % 2 != 0 || pass.gate) return false;
  const int64_t forced = context.option("conv_pairs");
  const bool aligned = reinterpret_cast<uintptr_t>(pass.input) % sizeof(float) == 0;
  return aligned && forced >= 0 && !context.option("exact") && multiplies_pairs(forced > 0);
}

// The pass as a Gather sees it, with each two neighbouring input channels as one.
inline Pass in_pairs(Pass pass) {
  pass.dtype = Dtype::kFloat32;
  pass.inputs /= 2;
  return pass;
}

// Pairs each element of one row of bfloat16 with that of another.
inline void pair_elements(const void* first, const void* second, int64_t count, void* pairs) {
  const auto* __restrict low = static_cast<const BFloat16*>(first);
  const auto* __restrict high = static_cast<const BFloat16*>(second);
  auto* __restrict target = static_cast<float*>(pairs);
  for (int64_t i = 0; i < count; ++i)
    target[i] = bit_cast<float>(low[i].bits | uint32_t{high[i].bits} << 16);
}

// Pairs each even row of a widened panel with the next. The result is the panel's first half.
inline void pair_rows(float* panel, int64_t rows, int64_t width) {
  const auto bits = [&](int64_t index) { return bit_cast<Vector<uint32_t>>(load(panel + index)); };
  for (int64_t row = 0; row < rows; row += 2) {
    for (int64_t i = 0; i < width; i += kLanes<float>) {
      const Vector<uint32_t> pairs = bits(row * width + i) >> 16 | bits((row + 1) * width + i);
      store(panel + row / 2 * width + i, bit_cast<Vector<float>>(pairs));
    }
  }
}

}  // namespace torchragged::conv
