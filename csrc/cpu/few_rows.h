// Products of a few rows with one matrix, which is laid out once and used at every step.
#pragma once

#include <algorithm>

#include "cpu/simd.h"

namespace torchragged {

template <class A>
class FewRowsProduct {
 public:
  FewRowsProduct() = default;

  // The matrix is [depth, columns], with these strides.
  FewRowsProduct(Context& context, const A* matrix, int64_t depth, int64_t columns,
                 int64_t depth_stride, int64_t column_stride)
      : depth_(depth), pitch_(pitch_for(columns)) {
    A* panels = context.scratch<A>(depth * pitch_);
    context.parallel_for(
        pitch_ / kPanel, ceil_div<int64_t>(1024, depth), [&](int64_t begin, int64_t end) {
          for (int64_t first = begin * kPanel; first < end * kPanel; first += kPanel) {
            const int64_t count = std::min(kPanel, columns - first);
            for (int64_t k = 0; k < depth; ++k) {
              A* row = panels + first * depth + k * kPanel;
              const A* source = matrix + k * depth_stride + first * column_stride;
              for (int64_t column = 0; column < count; ++column) {
                row[column] = source[column * column_stride];
              }
              std::fill(row + count, row + kPanel, A(0));
            }
          }
        });
    panels_ = panels;
  }

  // How far apart the rows of a result lie.
  static int64_t pitch_for(int64_t columns) { return ceil_div(columns, kPanel) * kPanel; }

  // A row's result does not depend on the other rows. A caller that alternates `backwards` starts
  // with the panels that are still in the cache.
  void multiply(const A* rows, int64_t row_pitch, int64_t count, A* result, bool backwards) const {
    const int64_t blocks = ceil_div<int64_t>(count, kMostRows);
    for (int64_t done = 0; done < pitch_; done += kPanel) {
      const int64_t column = backwards ? pitch_ - kPanel - done : done;
      for (int64_t block = 0; block < blocks; ++block) {
        const int64_t first = count * block / blocks, last = count * (block + 1) / blocks;
        tile<kMostRows>(last - first, rows + first * row_pitch, row_pitch,
                        panels_ + column * depth_, result + first * pitch_ + column);
      }
    }
  }

 private:
  static constexpr int kMostRows = 6, kVectors = kVectorRegisters / 8;
  static constexpr int64_t kPanel = int64_t{kVectors} * kLanes<A>;

  template <int kRows>
  void tile(int64_t count, const A* rows, int64_t row_pitch, const A* panel, A* result) const {
    if constexpr (kRows > 1) {
      if (count < kRows) return tile<kRows - 1>(count, rows, row_pitch, panel, result);
    }
    Vector<A> sums[kRows][kVectors] = {};
    for (int64_t k = 0; k < depth_; ++k, panel += kPanel) {
      Vector<A> weights[kVectors];
      TR_UNROLL for (int64_t v = 0; v < kVectors; ++v) weights[v] = load(panel + v * kLanes<A>);
      TR_UNROLL for (int64_t row = 0; row < kRows; ++row) {
        const A value = rows[row * row_pitch + k];
        TR_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += value * weights[v];
      }
    }
    TR_UNROLL for (int64_t row = 0; row < kRows; ++row) {
      TR_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
        store(result + row * pitch_ + v * kLanes<A>, sums[row][v]);
      }
    }
  }

  const A* panels_ = nullptr;
  int64_t depth_ = 0, pitch_ = 0;
};

}  // namespace torchragged
