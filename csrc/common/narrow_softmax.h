// A softmax over a few channels, on the CPU only.
#pragma once

#include "common/kernel.h"

namespace torchragged {

// Buffers are contiguous [rows, channels]. With `grad`, `input` is the softmax's result, and
// `output` the gradient of what it was given.
struct NarrowSoftmax {
  TR_PARAMS(NarrowSoftmax);
  static constexpr int32_t kMostChannels = 31;
  int64_t rows;
  int32_t channels;
  bool logarithm;
  const float *input, *grad;
  float* output;
};

}  // namespace torchragged
