// The two matrix products for groups so narrow that a vector holds whole ones: depthwise
// convolution, and four channels a group as in ResNeXt.
#pragma once

#include "cpu/conv/gemm.h"

namespace torchragged::conv {

inline bool is_depthwise(const Pass& pass) {
  const bool fours = pass.inputs == 4 && pass.dtype != Dtype::kFloat64;
  return pass.groups > 1 && pass.inputs == pass.outputs && (pass.inputs == 1 || fours);
}

// Below, c(i) is channel i of the group that holds channel c.

// output[row][c] = bias[c] + the sum over taps and i of rows[tap][row][c(i)] * weights[tap][i][c].
template <class A>
struct DepthwiseProduct {
  const A* const* rows;  // [taps][pitch]
  int64_t count, taps, pitch, channels, group_size;
  const A *weights, *bias;
  int64_t weight_pitch;
  int64_t fresh_line;  // At a stride of 2, how many taps before the last line another is new.
  A* const* outputs;
};

// output[tap][i][c] += the sum over rows of rows[tap][row][c(i)] * grads[row][c].
template <class A>
struct DepthwiseGradProduct {
  const A* const* rows;  // [taps][pitch]
  int64_t count, taps, pitch, channels, group_size;
  const A* grads;
  int64_t grad_pitch;
  A* output;
  int64_t output_pitch;
};

template <class A>
void multiply(const DepthwiseProduct<A>& product);
template <class A>
void multiply(const DepthwiseGradProduct<A>& product);

}  // namespace torchragged::conv
