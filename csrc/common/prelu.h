// PReLU and its gradients in one pass each, on the CPU only.
#pragma once

#include "common/kernel.h"

namespace torchragged {

// Buffers are contiguous [rows, channels], and `slopes` has one for each channel. With `grad`,
// `output` is the input's gradient, and `shares` each chunk's part of the slopes'.
struct Prelu {
  TR_PARAMS(Prelu);
  int64_t rows, channels;
  const float *input, *slopes, *grad;
  float* output;
  double* shares;  // [chunks, channels]

  // So many rows make a line, which is long enough for any channel count to fill its vectors.
  int64_t line_rows() const { return channels < 256 ? ceil_div<int64_t>(16, channels) * 16 : 1; }
  // One float32 sum takes a value from each line of a chunk.
  int64_t chunk_rows() const { return 64 * line_rows(); }
  int64_t chunks() const { return ceil_div(rows, chunk_rows()); }
};

}  // namespace torchragged
