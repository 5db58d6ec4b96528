// The two innermost loops of a strided copy. They move cells: bytes that adjoin in both buffers.
#pragma once

#include <algorithm>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/copy.h"
#include "cpu/simd.h"

namespace torchragged {

// Strides count bytes. `a` has the smaller stride in the result.
struct Plane {
  CopyLoop a, b;
  int64_t cell;
};

using PlaneCopy = void (*)(const char* from, char* to, const Plane& plane);

constexpr int64_t kCacheLine = 64;
constexpr int64_t kShortLoop = 8;  // A loop below this costs more to start than to run.

template <class Move>
TR_HD void for_each_cell(const char* from, char* to, const Plane& plane, const Move& move) {
  const bool b_inside =
      plane.cell < kCacheLine && plane.a.extent < std::min(kShortLoop, plane.b.extent);
  const CopyLoop inner = b_inside ? plane.b : plane.a, outer = b_inside ? plane.a : plane.b;
  for (int64_t j = 0; j < outer.extent; ++j) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < inner.extent; ++i) {
      move(from + j * outer.from + i * inner.from, to + j * outer.to + i * inner.to);
    }
  }
}

template <int kBytes>
void copy_exact_cells(const char* from, char* to, const Plane& plane) {
  for_each_cell(from, to, plane, [](const char* in, char* out) { memcpy(out, in, kBytes); });
}

// A cell of kBytes to twice as many is two moves that overlap.
template <int kBytes>
void copy_odd_cells(const char* from, char* to, const Plane& plane) {
  for_each_cell(from, to, plane, [last = plane.cell - kBytes](const char* in, char* out) {
    memcpy(out, in, kBytes);
    memcpy(out + last, in + last, kBytes);
  });
}

inline void copy_wide_cells(const char* from, char* to, const Plane& plane) {
  const int64_t last = plane.cell - kCacheLine;
  for_each_cell(from, to, plane, [last](const char* in, char* out) {
    for (int64_t byte = 0; byte < last; byte += kCacheLine) {
      memcpy(out + byte, in + byte, kCacheLine);
    }
    memcpy(out + last, in + last, kCacheLine);
  });
}

#ifdef __AVX2__
// Whole cache lines, stored past the cache, which spares reading the result first. The caller
// fences.
inline void stream_cells(const char* from, char* to, const Plane& plane) {
  constexpr int64_t kHalf = kCacheLine / 2;
  CopyLoop a = plane.a;
  const CopyLoop b = plane.b;
  if (a.from < 0) {  // Reading forwards matters more than writing so.
    from += (a.extent - 1) * a.from;
    to += (a.extent - 1) * a.to;
    a = {.extent = a.extent, .from = -a.from, .to = -a.to};
  }
  for (int64_t j = 0; j < b.extent; ++j) {
    for (int64_t i = 0; i < a.extent; ++i) {
      const auto* in = reinterpret_cast<const __m256i*>(from + j * b.from + i * a.from);
      auto* out = reinterpret_cast<__m256i*>(to + j * b.to + i * a.to);
      for (int64_t half = 0; half < plane.cell / kHalf; half += 2) {
        prefetch(in + half, b.from);
        _mm256_stream_si256(out + half, _mm256_loadu_si256(in + half));
        _mm256_stream_si256(out + half + 1, _mm256_loadu_si256(in + half + 1));
      }
    }
  }
}
#endif

// `a` itself adjoins in both buffers.
inline void copy_runs(const char* from, char* to, const Plane& plane) {
  for (int64_t j = 0; j < plane.b.extent; ++j) {
    memcpy(to + j * plane.b.to, from + j * plane.b.from, plane.a.extent * plane.cell);
  }
}

// With their steps known, the compiler turns the next three into vector shuffles.
template <int kBytes, int kStep>
void copy_stepped(const char* __restrict from, char* __restrict to, const Plane& plane) {
  const CopyLoop a = plane.a, b = plane.b;
  for (int64_t j = 0; j < b.extent; ++j) {
    for (int64_t i = 0; i < a.extent; ++i) {
      memcpy(to + j * b.to + i * kBytes, from + j * b.from + i * kStep * kBytes, kBytes);
    }
  }
}

template <int kBytes, int kWays>
void deinterleave_cells(const char* __restrict from, char* __restrict to, const Plane& plane) {
  const int64_t count = plane.a.extent, pitch = plane.b.to;
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) {
    for (int way = 0; way < kWays; ++way) {
      memcpy(to + way * pitch + i * kBytes, from + (i * kWays + way) * kBytes, kBytes);
    }
  }
}

template <int kBytes, int kWays>
void interleave_cells(const char* __restrict from, char* __restrict to, const Plane& plane) {
  const int64_t count = plane.b.extent, pitch = plane.a.from;
#pragma GCC ivdep
  for (int64_t j = 0; j < count; ++j) {
    for (int way = 0; way < kWays; ++way) {
      memcpy(to + (j * kWays + way) * kBytes, from + way * pitch + j * kBytes, kBytes);
    }
  }
}

// Transposes by zipping, which every instruction set does for any element in 16 bytes.
template <class V, int kSide>
TR_HD void zip_transpose(V (&rows)[kSide]) {
  constexpr auto kLow = [](int lane) { return lane / 2 + lane % 2 * kSide; };
  constexpr auto kHigh = [](int lane) { return lane / 2 + lane % 2 * kSide + kSide / 2; };
  TR_UNROLL for (int done = 1; done < kSide; done *= 2) {
    V zipped[kSide];
    TR_UNROLL for (int row = 0; row < kSide; row += 2) {
      zipped[row] = shuffle<kLow>(rows[row / 2], rows[(row + kSide) / 2]);
      zipped[row + 1] = shuffle<kHigh>(rows[row / 2], rows[(row + kSide) / 2]);
    }
    TR_UNROLL for (int row = 0; row < kSide; ++row) rows[row] = zipped[row];
  }
}

// Turns squares in registers. The last square along a loop overlaps the one before it.
template <class T, int kSide>
void transpose_cells(const char* from, char* to, const Plane& plane) {
  constexpr int64_t kBytes = sizeof(T);
  const CopyLoop a = plane.a, b = plane.b;
  if (a.extent < kSide || b.extent < kSide) return copy_exact_cells<kBytes>(from, to, plane);
  // The processor cannot follow so many rows. These reach the same place in the next tile.
  const int64_t from_ahead = b.extent * kBytes * (a.from == b.extent * kBytes ? a.extent : 1);
  const int64_t to_ahead = a.extent * kBytes * (b.to == a.extent * kBytes ? b.extent : 1);
  for (int64_t next_j = 0; next_j < b.extent; next_j += kSide) {
    for (int64_t next_i = 0; next_i < a.extent; next_i += kSide) {
      const int64_t i = std::min(next_i, a.extent - kSide), j = std::min(next_j, b.extent - kSide);
      Vector<T, kSide> rows[kSide];
      TR_UNROLL for (int row = 0; row < kSide; ++row) {
        const char* in = from + (i + row) * a.from + j * kBytes;
        prefetch(in, from_ahead);
        memcpy(&rows[row], in, kSide * kBytes);
      }
      if constexpr (kSide * kBytes == 16) {
        zip_transpose(rows);
      } else {
        transpose<T>(rows);
      }
      TR_UNROLL for (int row = 0; row < kSide; ++row) {
        char* out = to + (j + row) * b.to + i * kBytes;
        prefetch(out, to_ahead);
        memcpy(out, &rows[row], kSide * kBytes);
      }
    }
  }
}

// For cells that are the lanes of a vector.
template <class T>
PlaneCopy choose_lane_copy(const Plane& plane) {
  constexpr int64_t kBytes = sizeof(T);
  const CopyLoop &a = plane.a, &b = plane.b;
  if (a.to != kBytes) return copy_exact_cells<kBytes>;
  if (b.from == kBytes) {
    if (a.from == b.extent * kBytes) {
      if (b.extent == 2) return deinterleave_cells<kBytes, 2>;
      if (b.extent == 3) return deinterleave_cells<kBytes, 3>;
      if (b.extent == 4) return deinterleave_cells<kBytes, 4>;
    }
    if (b.to == a.extent * kBytes) {
      if (a.extent == 2) return interleave_cells<kBytes, 2>;
      if (a.extent == 3) return interleave_cells<kBytes, 3>;
      if (a.extent == 4) return interleave_cells<kBytes, 4>;
    }
    const int64_t side = std::min(a.extent, b.extent);
    if constexpr (kBytes >= 4) {
      if (side >= kLanes<T>) return transpose_cells<T, kLanes<T>>;
    }
    if (side >= 16 / kBytes) return transpose_cells<T, 16 / kBytes>;
  }
  if (a.extent >= kShortLoop && a.from == -kBytes) return copy_stepped<kBytes, -1>;
  if (a.extent >= kShortLoop && a.from == 2 * kBytes) return copy_stepped<kBytes, 2>;
  return copy_exact_cells<kBytes>;
}

// For any strides.
inline PlaneCopy choose_cell_copy(int64_t cell) {
  if (cell >= kCacheLine) return copy_wide_cells;
  if (cell > 32) return copy_odd_cells<32>;
  if (cell > 16) return copy_odd_cells<16>;
  if (cell == 16) return copy_exact_cells<16>;
  if (cell > 8) return copy_odd_cells<8>;
  if (cell == 8) return copy_exact_cells<8>;
  if (cell > 4) return copy_odd_cells<4>;
  if (cell == 4) return copy_exact_cells<4>;
  if (cell == 3) return copy_odd_cells<2>;
  return cell == 2 ? copy_exact_cells<2> : copy_exact_cells<1>;
}

// The choice also holds for a part of the plane, unless that cuts a loop of 4 or fewer.
inline PlaneCopy choose_plane_copy(const Plane& plane) {
  const int64_t cell = plane.cell;
  if (plane.a.from == cell && plane.a.to == cell) return copy_runs;
  if (cell == 8) return choose_lane_copy<uint64_t>(plane);
  if (cell == 4) return choose_lane_copy<uint32_t>(plane);
  if (cell == 2) return choose_lane_copy<uint16_t>(plane);
  return cell == 1 ? choose_lane_copy<uint8_t>(plane) : choose_cell_copy(cell);
}

}  // namespace torchragged
