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

// Unrolls the loop that follows, so that the arrays it indexes can live in registers.
#define TR_UNROLL _Pragma("GCC unroll 32")

template <class A>
constexpr int kLanes = kVectorBytes / sizeof(A);

template <class A, int kCount>
struct VectorTypes {
  typedef A Aligned __attribute__((vector_size(kCount * sizeof(A))));
  typedef A Unaligned __attribute__((vector_size(kCount * sizeof(A)), aligned(sizeof(A))));
};

template <class A>
struct VectorTypes<A, 1> {
  using Aligned = A;
  using Unaligned = A;
};

template <class A, int kCount = kLanes<A>>
using Vector = typename VectorTypes<A, kCount>::Aligned;

template <class A, int kCount = kLanes<A>>
TR_HD Vector<A, kCount> load(const A* source) {
  return *reinterpret_cast<const typename VectorTypes<A, kCount>::Unaligned*>(source);
}

template <class A, class V>
TR_HD void store(A* target, V value) {
  constexpr int kBytes = sizeof(V);
  *reinterpret_cast<typename VectorTypes<A, kBytes / sizeof(A)>::Unaligned*>(target) = value;
}

// Fetches the line `bytes` past an address, which may lie beyond its buffer.
TR_HD void prefetch(const void* address, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave the buffer.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes));
}

// Lane i of the result is lane kFrom(i) of `low` followed by `high`.
template <auto kFrom, class V>
TR_HD V shuffle(V low, V high) {
  constexpr int kCount = sizeof(V) / sizeof(low[0]);
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return V{(kFrom(kLane) < kCount ? low : high)[kFrom(kLane) % kCount]...};
  }(std::make_integer_sequence<int, kCount>{});
}

// Swaps the off-diagonal quarters of a square, then those of each quarter, and so on.
template <class A, int kSide = kLanes<A> / 2>
TR_HD void transpose(Vector<A> (&rows)[kLanes<A>]) {
  constexpr auto kUpper = [](int lane) {
    return lane / kSide % 2 ? lane - kSide + kLanes<A> : lane;
  };
  constexpr auto kLower = [](int lane) {
    return lane / kSide % 2 ? lane + kLanes<A> : lane + kSide;
  };
  TR_UNROLL for (int row = 0; row < kLanes<A>; ++row) {
    if (row / kSide % 2) continue;
    const Vector<A> upper = rows[row], lower = rows[row + kSide];
    rows[row] = shuffle<kUpper>(upper, lower);
    rows[row + kSide] = shuffle<kLower>(upper, lower);
  }
  if constexpr (kSide > 1) transpose<A, kSide / 2>(rows);
}

// Stores the first `count` lanes.
template <class A>
TR_HD void store_first(A* target, Vector<A> value, size_t count) {
  A lanes[kLanes<A>];
  store(lanes, value);
  size_t done = 0;
  TR_UNROLL for (size_t piece = kLanes<A>; piece > 0; piece /= 2) {
    if (count & piece) std::memcpy(target + done, lanes + done, piece * sizeof(A));
    done += count & piece;
  }
}

}  // namespace torchragged
