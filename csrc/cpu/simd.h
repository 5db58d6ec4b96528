// The widest vector of this instruction set, in the compiler's vector extensions.
#pragma once

#include <cstring>
#include <utility>

#include "common/scalar.h"

namespace torchragged {

// Setting TR_VECTOR_BYTES to 64 runs the AVX-512 tile shapes on a processor without it.
#if defined(TR_VECTOR_BYTES)
constexpr int kVectorBytes = TR_VECTOR_BYTES;
#elif defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#ifdef __aarch64__
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = kVectorBytes == 64 ? 32 : 16;
#endif

template <class A>
struct VectorTypes {
  typedef A Aligned __attribute__((vector_size(kVectorBytes)));
  typedef A Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(A))));
};

template <class A>
using Vector = typename VectorTypes<A>::Aligned;

template <class A>
constexpr int kLanes = kVectorBytes / sizeof(A);

template <class A>
TR_HD Vector<A> load(const A* source) {
  return *reinterpret_cast<const typename VectorTypes<A>::Unaligned*>(source);
}

template <class A>
TR_HD void store(A* target, Vector<A> value) {
  *reinterpret_cast<typename VectorTypes<A>::Unaligned*>(target) = value;
}

// Unrolls the loop that follows, so that the arrays it indexes can live in registers.
#define TR_UNROLL _Pragma("GCC unroll 32")

}  // namespace torchragged
