// Parameters of the convolution kernels. Every buffer has the element type `dtype`, and all but
// the weight are contiguous [pixels, channels], aligned to one element only.
#pragma once

#include "common/activation.h"
#include "common/geometry.h"

namespace torchragged {

// `source` is the convolution's input and `target` its output, in all three passes.
struct ConvLayer {
  Geometry source, target;
  Window window;
  int32_t in_channels, out_channels, groups;  // Channels of all groups together.
  // In elements, for a weight of [out_channels, in_channels / groups, kernel z, y, x].
  int64_t stride_out, stride_in, stride_z, stride_y, stride_x;
  Dtype dtype;
  bool allow_tf32;
  bool volumes;  // Otherwise every image is one slice, and the window is flat in z.
};

// output = activation(convolution + bias + residual); bias and residual may be null.
struct ConvForward {
  TR_PARAMS(ConvForward);
  ConvLayer layer;
  const void *input, *weight, *bias, *residual;
  Activation activation;
  void* output;
};

// The mean of ConvForward's output over each image, which is never stored: `forward.output` is
// [images, out_channels].
struct ConvAveragePool {
  TR_PARAMS(ConvAveragePool);
  ConvForward forward;
};

// Two shortcuts for inference, which only the CPU has, in float32.

// ConvForward of a 1x1 layer, on its input times `gate`, which is [images, in_channels].
struct ConvGated {
  TR_PARAMS(ConvGated);
  ConvForward forward;
  const void* gate;
};

// A depthwise layer between two of one group, the second 1x1, which alone may have a residual.
// Either may have a null weight, and is then left out. Only the first has an input, and only the
// last an output. `means` may be null, or gets each image's mean of the depthwise layer's output.
struct ConvBlock {
  TR_PARAMS(ConvBlock);
  ConvForward expand, depthwise, project;
  float* means;
  int64_t* served;  // Set to 0 if the kernel has no loops for these layers, and does nothing.
};

// With a bias of in_channels elements, which may be null, this is the transposed convolution.
struct ConvInputGrad {
  TR_PARAMS(ConvInputGrad);
  ConvLayer layer;
  const void *output_grad, *weight, *bias;
  void* input_grad;
};

// The layer's strides are those of weight_grad, which is contiguous or channels-last.
struct ConvWeightGrad {
  TR_PARAMS(ConvWeightGrad);
  ConvLayer layer;
  const void *input, *output_grad;
  void* weight_grad;
};

}  // namespace torchragged
