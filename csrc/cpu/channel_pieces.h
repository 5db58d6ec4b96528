// For loops that read whole pixels from anywhere: a pixel's channels in pieces of constant size.
#pragma once

#include "cpu/widening_loads.h"

namespace torchragged {

// Some channels of one pixel, in registers.
template <class A, int kVectors, int kWidth>
struct Piece {
  static constexpr int kSize = kVectors * kWidth;
  Vector<A, kWidth> parts[kVectors] = {};

  template <class T>
  TR_HD static Vector<A, kWidth> read(const T* from) {
    if constexpr (kWidth == 1) {
      return static_cast<A>(*from);
    } else {
      return load_lanes<kWidth>(from);
    }
  }

  template <class T>
  TR_HD static Piece of(const T* from) {
    Piece piece;
    TR_UNROLL for (int64_t part = 0; part < kVectors; ++part) {
      piece.parts[part] = read(from + part * kWidth);
    }
    return piece;
  }

  template <class T>
  TR_HD void add(const T* from, A weight) {
    TR_UNROLL for (int64_t part = 0; part < kVectors; ++part) {
      parts[part] += weight * read(from + part * kWidth);
    }
  }

  TR_HD void add(const Piece& other, A weight) {
    TR_UNROLL for (int part = 0; part < kVectors; ++part) parts[part] += weight * other.parts[part];
  }

  TR_HD void write(A* to) const {
    TR_UNROLL for (int64_t part = 0; part < kVectors; ++part) {
      store_lanes(to + part * kWidth, parts[part]);
    }
  }

  TR_HD void add_to(A* to, A weight) const {
    Piece sum = of(to);
    sum.add(*this, weight);
    sum.write(to);
  }

  template <class T>
  TR_HD A dot(const T* from) const {
    Vector<A, kWidth> lanes = parts[0] * read(from);
    TR_UNROLL for (int64_t part = 1; part < kVectors; ++part) {
      lanes += parts[part] * read(from + part * kWidth);
    }
    A values[kWidth];
    store_lanes(values, lanes);
    TR_UNROLL for (int half = kWidth / 2; half > 0; half /= 2) {
      TR_UNROLL for (int lane = 0; lane < half; ++lane) values[lane] += values[lane + half];
    }
    return values[0];
  }
};

// Calls body(piece, first, last), which takes the channels [first, last) by pieces of that type.
template <class A, class Body>
TR_HD void for_each_piece(int64_t channels, const Body& body) {
  int64_t done = 0;
  const auto take = [&]<class P>(P piece) {
    const int64_t last = done + (channels - done) / P::kSize * P::kSize;
    if (last > done) body(piece, done, last);
    done = last;
  };
  if constexpr (sizeof(A) == 4) {  // float64 is for checking, and makes do with fewer.
    take(Piece<A, 4, kLanes<A>>{});
    if constexpr (kLanes<A> > 4) take(Piece<A, 1, 8>{});
  }
  take(Piece<A, 1, 16 / sizeof(A)>{});
  if constexpr (sizeof(A) == 4) take(Piece<A, 3, 1>{});
  take(Piece<A, 1, 1>{});
}

}  // namespace torchragged
