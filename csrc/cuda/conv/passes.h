// The ways to run a convolution, between which conv.cu chooses, and the steps that they share.
#pragma once

#include <vector>

#include "common/conv.h"
#include "cuda/conv/loaders.cuh"
#include "cuda/conv/output.cuh"

namespace torchragged::conv {

constexpr int kBlockThreads = 256;  // Of every kernel but the tiled products.

// The forward pass or the input gradient: both slide the weights over `source`.
struct Pass {
  ConvLayer layer;
  bool input_grad;
  const void *source, *weight;
  Output output;

  TR_HD const Geometry& from() const { return input_grad ? layer.target : layer.source; }
  TR_HD const Geometry& to() const { return input_grad ? layer.source : layer.target; }
  TR_HD int source_channels() const { return input_grad ? layer.out_channels : layer.in_channels; }
};

TR_HD int tap_count(const ConvLayer& layer) {
  return layer.window.z.kernel * layer.window.y.kernel * layer.window.x.kernel;
}

TR_HD int64_t weight_index(const ConvLayer& layer, int out, int in, int y, int x) {
  return out * layer.stride_out + in * layer.stride_in + y * layer.stride_y + x * layer.stride_x;
}

// The same for a line of the kernel, counted through all of its slices.
TR_HD int64_t line_weight_index(const ConvLayer& layer, int out, int in, int line, int x) {
  const int z = layer.volumes ? line / layer.window.y.kernel : 0;
  return weight_index(layer, out, in, line - z * layer.window.y.kernel, x) + z * layer.stride_z;
}

void run_forward_gemm(Context& context, const Pass& pass);
void run_input_grad_gemm(Context& context, const Pass& pass);
void run_weight_grad_gemm(Context& context, const ConvWeightGrad& p);
void run_volume_gemm(Context& context, const Pass& pass);
void run_volume_gemm(Context& context, const ConvWeightGrad& p);
void run_direct(Context& context, const Pass& pass);
void run_direct(Context& context, const ConvWeightGrad& p);

// These return false, having done nothing, for a layer that is not theirs.
bool try_depthwise(Context& context, const Pass& pass);
bool try_depthwise(Context& context, const ConvWeightGrad& p);
bool try_stem(Context& context, const Pass& pass);
bool try_stem(Context& context, const ConvWeightGrad& p);
bool try_few_outputs(Context& context, const Pass& pass);
bool try_wgmma(Context& context, const Pass& pass);

// operands.cu. Copies move `unit` elements, so each group's channels must be a multiple of that, at
// an aligned address. What is not is first copied to scratch memory, with zeros for padding.
struct Pixels {
  uintptr_t data;
  int channels;  // Of one group.
};

Pixels align_pixels(Context& context, const ConvLayer& layer, const void* data, int pixels,
                    int channels, int unit);
// Channels-last weights are never copied. Says if they do not lie in such units.
bool reads_by_element(const Context& context, const Pass& pass, int unit);
Filters align_filters(Context& context, const Pass& pass, int unit);
Gather make_gather(Context& context, const ConvLayer& layer, bool input_grad, const void* source,
                   int unit);

// The geometry of images of cells, where `resize` turns {height, width} in pixels into cells. A
// volume has a slice of cells for each `slices` of its own. It has no host table.
template <class Resize>
Geometry make_cells(Context& context, const Geometry& pixels, const Resize& resize,
                    int slices = 1) {
  std::vector<Image> table(pixels.count + 1);
  int offset = 0;
  for (int index = 0; index < pixels.count; ++index) {
    const auto [height, width] = resize(pixels.host[index].height, pixels.host[index].width);
    const int cells = ceil_div(pixels.host[index].depth(), slices) * height * width;
    table[index] = {height, width, offset, cells};
    offset += cells;
  }
  table.back().offset = offset;
  return {context.upload(table.data(), pixels.count + 1), nullptr, pixels.count, offset};
}

// merge.cu. Partial sums are of the accumulator's type, and are added in a fixed order.

// The output that a pass's kernel should write: when pooling, totals of runs of `run` rows.
Output begin_output(Context& context, const Pass& pass, int run);
void end_output(Context& context, const Pass& pass, const Output& written, int run);

// From `partials` of [splits][out channel][tap][`inputs`], where `inputs` may be padded.
void merge_weight_grad(Context& context, const ConvWeightGrad& p, const void* partials, int splits,
                       int inputs);

}  // namespace torchragged::conv
