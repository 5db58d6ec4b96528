#include "cpu/spans.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace torchragged {
namespace {

template <class From, class To>
void convert(const From* __restrict from, int64_t count, To* __restrict to) {
  int64_t index = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<From, Half>) {
    for (; index + 8 <= count; index += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + index));
      _mm256_storeu_ps(to + index, _mm256_cvtph_ps(halves));
    }
  } else if constexpr (std::is_same_v<To, Half>) {
    for (; index + 8 <= count; index += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + index),
                       _mm256_cvtps_ph(_mm256_loadu_ps(from + index), _MM_FROUND_TO_NEAREST_INT));
    }
  }
#endif
  for (; index < count; ++index) to[index] = static_cast<To>(from[index]);
}

}  // namespace

void widen(const void* data, Dtype dtype, int64_t start, int64_t count, float* wide) {
  if (dtype == Dtype::kFloat16) return convert(static_cast<const Half*>(data) + start, count, wide);
  convert(static_cast<const BFloat16*>(data) + start, count, wide);
}

void narrow(const float* wide, void* data, Dtype dtype, int64_t start, int64_t count) {
  if (dtype == Dtype::kFloat16) return convert(wide, count, static_cast<Half*>(data) + start);
  convert(wide, count, static_cast<BFloat16*>(data) + start);
}

}  // namespace torchragged
