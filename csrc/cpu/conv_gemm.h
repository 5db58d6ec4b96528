// The two matrix products under every convolution but the depthwise ones. Their left operand is
// a table of pointers, so they know nothing of images, borders or strides.
#pragma once

#include "cpu/conv_pass.h"

namespace torchragged::conv {

// The right operand is cut into panels a few vectors wide, each stored row after row.
constexpr int kPanelVectors = kVectorRegisters == 32 ? 4 : 2;
constexpr int kMaxPanelVectors = kVectorRegisters == 32 ? 4 : 3;
// A multiple of every tile's height. Tables of row pointers are padded to it.
constexpr int64_t kRowUnit = 24;

// The width of the next panel, when `columns` are left. A lone vector would run slower.
template <class A>
constexpr int64_t panel_width(int64_t columns) {
  const int64_t vectors = ceil_div<int64_t>(columns, kLanes<A>);
  return (vectors <= kMaxPanelVectors ? vectors : kPanelVectors) * kLanes<A>;
}

// output[row] = bias + the sum over segments s and k < depth of rows[s][row][k] * panel[s][k].
template <class A>
struct RowProduct {
  const A* const* rows;  // [segments][pitch]
  int64_t count, segments, pitch, depth;
  int64_t row_offset;  // Added to every pointer of `rows`.
  const A *panel, *bias;
  int64_t width;
  A* const* outputs;
  int64_t output_offset;
};

// output[k] += the sum over rows of rows[row][k] * panel[row], for k < depth.
template <class A>
struct ColumnProduct {
  const A* const* rows;
  int64_t count, depth;
  const A* panel;
  int64_t width;
  A* output;
  int64_t output_pitch;
};

template <class A>
void multiply(const RowProduct<A>& product);
template <class A>
void multiply(const ColumnProduct<A>& product);

}  // namespace torchragged::conv
