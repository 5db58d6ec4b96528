// Work along the rows of [rows, channels] that torch's CPU kernels do a row at a time. CPU only.
#pragma once

#include "common/geometry.h"
#include "common/kernel.h"

namespace torchragged {

// In the order of REDUCTIONS in python/torchragged/_ops/rows.py.
enum class RowReduction : int32_t { kSum, kMean, kProd, kMax, kMin, kNorm, kLogSumExp, kCount };

// `input` is contiguous. With `grad`, which has a value for each row, `output` is the input's
// gradient; sums and means have none here.
struct ReduceRows {
  TR_PARAMS(ReduceRows);
  int64_t rows;
  int32_t channels;
  RowReduction reduction;
  const float *input, *grad;
  float* output;
  int64_t* indices;  // Of a row's first NaN or else its first extreme. May be null.
};

// A stride of 0 broadcasts.
template <class T>
struct Strided {
  const T* data;
  int64_t row_stride, column_stride;
};

// In the order of ADD and its kin in python/torchragged/_ops/rows.py.
enum class Operation : int32_t { kAdd, kSubtract, kMultiply, kDivide, kCopySecond, kCount };

struct Arithmetic {
  TR_PARAMS(Arithmetic);
  int64_t rows, channels;
  Operation operation;
  Strided<float> first, second;
  const Geometry* images;  // If not null, `second` has a row for each of them.
  float* output;           // Contiguous. It may be `first`.
};

// Neighbouring columns of the result that are neighbours in one source too. All counts are bytes.
struct ColumnRun {
  const char* source;
  int64_t row_stride, width;
};

struct JoinColumns {
  TR_PARAMS(JoinColumns);
  int64_t rows, width, count;
  const ColumnRun* runs;
  char* output;
};

}  // namespace torchragged
