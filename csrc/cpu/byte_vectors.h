// Vectors of bytes, made of groups of 16 within which every shuffle stays.
#pragma once

#include <algorithm>
#include <cstring>

#ifdef __SSE2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "common/scalar.h"

namespace torchragged::bytes {

#ifdef __AVX2__
constexpr int64_t kGroups = 2;
#else
constexpr int64_t kGroups = 1;
#endif
constexpr int64_t kGroup = 16, kWidth = kGroups * kGroup;

// Holds bytes, pairs of 16-bit numbers or 32-bit sums.
typedef int32_t Words __attribute__((vector_size(kWidth)));

TR_HD Words load(const uint8_t* from) {
  Words words;
  std::memcpy(&words, from, kWidth);
  return words;
}

TR_HD void store(uint8_t* to, Words words) { std::memcpy(to, &words, kWidth); }

// `low` and `high` interleave the first or the last 8 bytes of each group of two vectors. `dot`
// multiplies their 16-bit numbers and adds each pair. `narrow` clamps sums to bytes, with 4 from
// each vector in turn. A group moves to or from a place of its own.
#ifdef __AVX2__

TR_HD Words low(Words a, Words b) { return Words(_mm256_unpacklo_epi8(__m256i(a), __m256i(b))); }
TR_HD Words high(Words a, Words b) { return Words(_mm256_unpackhi_epi8(__m256i(a), __m256i(b))); }
TR_HD Words dot(Words a, Words b) { return Words(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

TR_HD Words narrow(const Words (&sums)[4]) {
  return Words(_mm256_packus_epi16(_mm256_packs_epi32(__m256i(sums[0]), __m256i(sums[1])),
                                   _mm256_packs_epi32(__m256i(sums[2]), __m256i(sums[3]))));
}

TR_HD Words load_groups(const uint8_t* first, const uint8_t* second) {
  return Words(_mm256_loadu2_m128i(reinterpret_cast<const __m128i_u*>(second),
                                   reinterpret_cast<const __m128i_u*>(first)));
}

TR_HD void store_groups(uint8_t* first, uint8_t* second, Words words) {
  _mm256_storeu2_m128i(reinterpret_cast<__m128i_u*>(second), reinterpret_cast<__m128i_u*>(first),
                       __m256i(words));
}

#else

TR_HD Words load_groups(const uint8_t* first, const uint8_t* /*second*/) { return load(first); }
TR_HD void store_groups(uint8_t* first, uint8_t* /*second*/, Words words) { store(first, words); }

#ifdef __SSE2__

TR_HD Words low(Words a, Words b) { return Words(_mm_unpacklo_epi8(__m128i(a), __m128i(b))); }
TR_HD Words high(Words a, Words b) { return Words(_mm_unpackhi_epi8(__m128i(a), __m128i(b))); }
TR_HD Words dot(Words a, Words b) { return Words(_mm_madd_epi16(__m128i(a), __m128i(b))); }

TR_HD Words narrow(const Words (&sums)[4]) {
  return Words(_mm_packus_epi16(_mm_packs_epi32(__m128i(sums[0]), __m128i(sums[1])),
                                _mm_packs_epi32(__m128i(sums[2]), __m128i(sums[3]))));
}

#elif defined(__aarch64__)

TR_HD Words low(Words a, Words b) { return Words(vzip1q_u8(uint8x16_t(a), uint8x16_t(b))); }
TR_HD Words high(Words a, Words b) { return Words(vzip2q_u8(uint8x16_t(a), uint8x16_t(b))); }

TR_HD Words dot(Words a, Words b) {
  const auto one = int16x8_t(a), other = int16x8_t(b);
  return Words(
      vpaddq_s32(vmull_s16(vget_low_s16(one), vget_low_s16(other)), vmull_high_s16(one, other)));
}

TR_HD Words narrow(const Words (&sums)[4]) {
  const int16x8_t first = vqmovn_high_s32(vqmovn_s32(int32x4_t(sums[0])), int32x4_t(sums[1]));
  const int16x8_t second = vqmovn_high_s32(vqmovn_s32(int32x4_t(sums[2])), int32x4_t(sums[3]));
  return Words(vqmovun_high_s16(vqmovun_s16(first), second));
}

#else

typedef uint8_t Bytes __attribute__((vector_size(kWidth)));

TR_HD Words interleaved(Bytes a, Bytes b, int first) {
  Bytes mixed;
  for (int at = 0; at < kWidth; ++at) mixed[at] = (at % 2 ? b : a)[first + at / 2];
  return Words(mixed);
}

TR_HD Words low(Words a, Words b) { return interleaved(Bytes(a), Bytes(b), 0); }
TR_HD Words high(Words a, Words b) { return interleaved(Bytes(a), Bytes(b), kGroup / 2); }
TR_HD Words dot(Words a, Words b) {
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

TR_HD Words narrow(const Words (&sums)[4]) {
  Bytes clamped;
  for (int at = 0; at < kWidth; ++at) clamped[at] = std::clamp(sums[at / 4][at % 4], 0, 255);
  return Words(clamped);
}

#endif
#endif

// Transposes each group's square of bytes.
TR_HD void transpose(Words (&rows)[kGroup]) {
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Words mixed[kGroup];
#pragma GCC unroll 8
    for (int64_t row = 0; row < kGroup / 2; ++row) {
      mixed[2 * row] = low(rows[row], rows[row + kGroup / 2]);
      mixed[2 * row + 1] = high(rows[row], rows[row + kGroup / 2]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < kGroup; ++row) rows[row] = mixed[row];
  }
}

}  // namespace torchragged::bytes
