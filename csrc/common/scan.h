// Scans down the rows of a [rows, channels] buffer, which start again at each segment.
//
// A rule says how: `lift` makes a State of an element, `join` is associative and has `identity` on
// its left, and `emit` gives the output. `Wide` is the same rule for elements of the State's
// precision.
#pragma once

#include <cmath>
#include <limits>

#include "common/scalar.h"

namespace torchragged {

enum class ScanKind : int32_t { kSum, kProduct, kLogSumExp, kHighest, kLowest };

struct Scan {
  TR_PARAMS(Scan);
  ScanKind kind;
  bool reversed;  // From each segment's last row to its first.
  bool integers;  // The elements are int64, whatever `dtype` says.
  Dtype dtype;
  const void* input;
  void* output;  // Of int64 indices for the extremes, else like the input.
  int64_t rows;
  int32_t channels;
  int64_t segments;       // At least one, and none is empty.
  const int64_t* starts;  // On the host. Each segment's first row, then `rows`.
};

// 16-bit elements convert only to and from float.
template <class To, class From>
TR_HD To convert_element(From value) {
  if constexpr (sizeof(To) == 2 || sizeof(From) == 2) {
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

template <class T, class A>
struct Accumulating {
  using Input = T;
  using Output = T;
  using State = A;

  TR_HD static A lift(T value, int64_t /*index*/) { return convert_element<A>(value); }
  TR_HD static T emit(A state) { return convert_element<T>(state); }
};

template <class T, class A>
struct RunningSum : Accumulating<T, A> {
  using Wide = RunningSum<A, A>;

  TR_HD static A identity() { return 0; }
  TR_HD static A join(A earlier, A later) { return earlier + later; }
};

template <class T, class A>
struct RunningProduct : Accumulating<T, A> {
  using Wide = RunningProduct<A, A>;

  TR_HD static A identity() { return 1; }
  TR_HD static A join(A earlier, A later) { return earlier * later; }
};

template <class T, class A>
struct RunningLogSumExp : Accumulating<T, A> {
  using Wide = RunningLogSumExp<A, A>;

  TR_HD static A identity() { return -std::numeric_limits<A>::infinity(); }
  TR_HD static A join(A earlier, A later) {
    // Equal infinities have no difference. A NaN comes through the other branch.
    const A gap = earlier == later ? 0 : std::fabs(earlier - later);
    return (earlier > later ? earlier : later) + std::log1p(std::exp(-gap));
  }
};

// A has 8 bytes: nvcc would move a struct with padding through local memory.
template <class A>
struct IndexedValue {
  A value;
  int64_t index;
};

// As in torch, the later of two equal values wins, and only a NaN replaces a NaN.
template <class T, class A, bool kHighest>
struct RunningExtreme {
  using Input = T;
  using Output = int64_t;
  using State = IndexedValue<A>;
  using Wide = RunningExtreme<A, A, kHighest>;

  TR_HD static State identity() {
    using Limits = std::numeric_limits<A>;
    if constexpr (Limits::has_infinity) {
      return {.value = kHighest ? -Limits::infinity() : Limits::infinity(), .index = 0};
    } else {
      return {.value = kHighest ? Limits::min() : Limits::max(), .index = 0};
    }
  }
  TR_HD static State lift(T value, int64_t index) {
    return {.value = convert_element<A>(value), .index = index};
  }
  TR_HD static State join(State earlier, State later) {
    const bool wins = (later.value != later.value) |
                      (kHighest ? later.value >= earlier.value : later.value <= earlier.value);
    return {.value = wins ? later.value : earlier.value,
            .index = wins ? later.index : earlier.index};
  }
  TR_HD static int64_t emit(State state) { return state.index; }
};

// Calls body(Rule{}). Floats add up in Least, or in their own type if that is wider. They multiply
// in double, since a product of later factors may leave float's range where no output does.
template <class Least, class Body>
void dispatch_rule(const Scan& p, const Body& body) {
  if (p.integers) {  // Unsigned arithmetic wraps around, as torch's does.
    if (p.kind == ScanKind::kSum) return body(RunningSum<int64_t, uint64_t>{});
    if (p.kind == ScanKind::kProduct) return body(RunningProduct<int64_t, uint64_t>{});
    if (p.kind == ScanKind::kHighest) return body(RunningExtreme<int64_t, int64_t, true>{});
    return body(RunningExtreme<int64_t, int64_t, false>{});
  }
  dispatch(p.dtype, [&]<class T>(T) {
    using A = std::common_type_t<Least, Accumulator<T>>;
    if (p.kind == ScanKind::kSum) return body(RunningSum<T, A>{});
    if (p.kind == ScanKind::kProduct) return body(RunningProduct<T, double>{});
    if (p.kind == ScanKind::kLogSumExp) return body(RunningLogSumExp<T, A>{});
    if (p.kind == ScanKind::kHighest) return body(RunningExtreme<T, double, true>{});
    body(RunningExtreme<T, double, false>{});
  });
}

}  // namespace torchragged
