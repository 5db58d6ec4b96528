#include "cpu/elements.h"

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

template <class A>
void read_elements(Dtype dtype, const void* source, int64_t offset, int64_t count, A* target) {
  dispatch_within<A>(
      dtype, [&]<class T>(T) { convert(static_cast<const T*>(source) + offset, count, target); });
}

template <class A>
void write_elements(Dtype dtype, const A* source, int64_t count, void* target, int64_t offset) {
  dispatch_within<A>(dtype,
                     [&]<class T>(T) { convert(source, count, static_cast<T*>(target) + offset); });
}

template void read_elements(Dtype, const void*, int64_t, int64_t, float*);
template void read_elements(Dtype, const void*, int64_t, int64_t, double*);
template void write_elements(Dtype, const float*, int64_t, void*, int64_t);
template void write_elements(Dtype, const double*, int64_t, void*, int64_t);

}  // namespace torchragged
