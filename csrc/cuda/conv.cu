// Chooses the kernels for a convolution. They are in conv/.
#include "cuda/conv/passes.h"

namespace torchragged {
namespace conv {
namespace {

// With one channel a group on either side, nearly all of a tile would be padding.
bool is_matrix_product(const ConvLayer& layer) {
  return std::max(layer.window.y.kernel, layer.window.x.kernel) <= kMaxGatherKernel &&
         (layer.groups == 1 || std::min(layer.in_channels, layer.out_channels) > layer.groups);
}

void run(Context& context, const Pass& pass) {
  if (try_depthwise(context, pass)) return;
  if (!is_matrix_product(pass.layer)) return run_direct(context, pass);
  if (try_stem(context, pass) || try_few_outputs(context, pass)) return;
  // The batch decides the tile. Every tile runs the same mma.sync, but a wgmma of its own shape.
  if (!context.option("exact") && try_wgmma(context, pass)) return;
  pass.input_grad ? run_input_grad_gemm(context, pass) : run_forward_gemm(context, pass);
}

void run_forward(Context& context, const ConvForward& p, bool pooled) {
  const int channels = p.layer.out_channels;
  run(context, {.layer = p.layer,
                .input_grad = false,
                .source = p.input,
                .weight = p.weight,
                .output = {.bias = p.bias,
                           .residual = p.residual,
                           .data = p.output,
                           .activation = p.activation,
                           .channels = channels,
                           .group_channels = channels / p.layer.groups,
                           .pooled = pooled}});
}

}  // namespace
}  // namespace conv

TR_KERNEL(ConvForward) { conv::run_forward(context, p, false); }

TR_KERNEL(ConvAveragePool) { conv::run_forward(context, p.forward, true); }

TR_KERNEL(ConvInputGrad) {
  const int channels = p.layer.in_channels;
  conv::run(context, {.layer = p.layer,
                      .input_grad = true,
                      .source = p.output_grad,
                      .weight = p.weight,
                      .output = {.bias = p.bias,
                                 .residual = nullptr,
                                 .data = p.input_grad,
                                 .activation = Activation::kNone,
                                 .channels = channels,
                                 .group_channels = channels / p.layer.groups,
                                 .pooled = false}});
}

TR_KERNEL(ConvWeightGrad) {
  if (conv::try_depthwise(context, p)) return;
  if (!conv::is_matrix_product(p.layer)) return conv::run_direct(context, p);
  if (!conv::try_stem(context, p)) conv::run_weight_grad_gemm(context, p);
}

}  // namespace torchragged
