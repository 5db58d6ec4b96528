// Checks a convolution's arguments into a ConvLayer.
#pragma once

#include "common/conv.h"
#include "ops/call.h"

namespace torchragged {

constexpr int64_t kMaxFilterElements = 1 << 30;  // Kernels count taps * channels in 32 bits.

// Everything but the weight's strides.
ConvLayer make_layer(const Call& call, int sides, const Geometry& source, const Geometry& target,
                     const Ints& fields, int64_t in_channels, int64_t out_channels, int64_t groups,
                     bool allow_tf32);
Ints weight_shape(const ConvLayer& layer);
void check_weight_rank(const Call& call, const Tensor& weight, int sides);
void attach_weight(const Call& call, ConvLayer& layer, const Tensor& weight);

}  // namespace torchragged
