// Parameters of the per-image reductions and of the broadcasts that undo them. Results of
// reductions are [images, channels]. Images may be empty, except in MaskedSum, but results may not.
#pragma once

#include "common/columns.h"

namespace torchragged {

// The sum of x, or of x * other unless that is null: wide, or averaged and of x's type.
struct ImageSum {
  TR_PARAMS(ImageSum);
  Columns columns;
  bool average;
  void* sum;
};

// The wide sums of x * other and of other, which is wide too. Where it is 0, x is ignored.
struct MaskedSum {
  TR_PARAMS(MaskedSum);
  Columns columns;
  void *sum, *weight;
};

struct ImageMoments {
  TR_PARAMS(ImageMoments);
  Columns columns;
  double *mean, *variance;
};

// The first or last NaN, or else the first maximum, and its row within the image. An empty image
// gives -inf and row 0.
struct ImageMax {
  TR_PARAMS(ImageMax);
  Columns columns;
  bool last_nan;
  void* values;
  int64_t* indices;
};

// Copies one element of each column to an [images, channels] output, or if transposed from an
// [images, channels] x. It passes over an index that lies outside its image.
struct ImagePick {
  TR_PARAMS(ImagePick);
  Columns columns;
  const int64_t* indices;
  bool transposed;
  void* output;
};

// Each image's row of values, of any type, at every one of its pixels.
struct ImageExpand {
  TR_PARAMS(ImageExpand);
  Geometry geometry;
  int32_t row_bytes;
  const void* values;
  void* output;
};

// output = x * tables[0] + tables[1].
struct ImageAffine {
  TR_PARAMS(ImageAffine);
  Columns columns;
  void* output;
};

// Here x is [images, channels]; each row is divided by its image's pixel count.
struct DivideByPixels {
  TR_PARAMS(DivideByPixels);
  Columns columns;
  void* output;
};

}  // namespace torchragged
