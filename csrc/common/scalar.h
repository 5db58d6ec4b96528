// The element types, and the types in which the floating-point ones accumulate.
#pragma once

#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "common/kernel.h"

namespace torchragged {

enum class Dtype : int32_t { kFloat32, kFloat64, kFloat16, kBFloat16 };

inline bool is_narrow(Dtype dtype) { return dtype == Dtype::kFloat16 || dtype == Dtype::kBFloat16; }

template <class To, class From>
TR_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The host conversions have no branches, so that loops over them vectorise.
struct Half {
  uint16_t bits;

  Half() = default;

  TR_HD explicit Half(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const uint32_t word = bit_cast<uint32_t>(value);
    const uint32_t size = word & 0x7fffffffu;
    const uint32_t normal = (size - (112u << 23) + 0xfffu + ((size >> 13) & 1)) >> 13;
    // Floats near 0.5 are spaced as subnormal halves are, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - (126u << 23);
    const uint32_t finite = size < (113u << 23) ? subnormal : normal;
    const uint32_t beyond = size > 0x7f800000u ? 0x7e00u : 0x7c00u;
    bits = ((word >> 16) & 0x8000u) | (size < (143u << 23) ? finite : beyond);
#endif
  }

  TR_HD explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t size = bits & 0x7fffu;
    const uint32_t normal = (size << 13) + (size >= 0x7c00u ? 224u << 23 : 112u << 23);
    const float subnormal = static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24f;
    const uint32_t word = size < 0x400u ? bit_cast<uint32_t>(subnormal) : normal;
    return bit_cast<float>(word | ((bits & 0x8000u) << 16));
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  TR_HD explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const uint32_t word = bit_cast<uint32_t>(value);
    const uint32_t rounded = (word + 0x7fffu + ((word >> 16) & 1)) >> 16;
    bits = (word & 0x7fffffffu) > 0x7f800000u ? 0x7fc0u : rounded;
#endif
  }

  TR_HD explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls body(T{}) for the element type T.
template <class Body>
void dispatch(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kFloat32:
      return body(float{});
    case Dtype::kFloat64:
      return body(double{});
    case Dtype::kFloat16:
      return body(Half{});
    case Dtype::kBFloat16:
      return body(BFloat16{});
  }
}

struct Bytes16 {
  uint32_t words[4];
};

// Calls body(T{}) for a type T of `size` bytes, a power of two up to 16.
template <class Body>
void dispatch_size(int32_t size, const Body& body) {
  if (size == 1) return body(uint8_t{});
  if (size == 2) return body(uint16_t{});
  if (size == 4) return body(uint32_t{});
  if (size == 8) return body(uint64_t{});
  body(Bytes16{});
}

}  // namespace torchragged
