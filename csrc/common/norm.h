// Parameters of normalization over each image's pixels and each group of channels. Batch norm
// passes all rows as one image.
#pragma once

#include "common/activation.h"
#include "common/columns.h"

namespace torchragged {

struct NormLayer {
  Columns columns;
  const void *weight, *bias;  // Wide, [channels], or null.
  int32_t groups;
  double eps;
  Activation activation;
};

// What a batch norm blends its statistics into.
struct RunningAverages {
  void *mean, *variance;  // [channels], or null.
  int64_t mean_stride, variance_stride;
  Dtype dtype;
  double momentum, unbiasing;
};

struct NormForward {
  TR_PARAMS(NormForward);
  NormLayer layer;
  void* output;
  double *mean, *variance;  // [images, groups]
  RunningAverages running;  // Only for one image, with a group for each channel.
};

// `layer.columns.other` is the output's gradient.
struct NormBackward {
  TR_PARAMS(NormBackward);
  NormLayer layer;
  const double *mean, *variance;
  void* input_grad;               // Null if it is not needed.
  void *weight_grad, *bias_grad;  // Wide, [images, channels]: each image's share.
};

struct RunningStats {
  TR_PARAMS(RunningStats);
  RunningAverages running;
  const double *mean, *variance;
  int32_t channels;
};

}  // namespace torchragged
