// The convolution kernels: each describes its work as a pass, and picks a path for it.
#include <numeric>

#include "cpu/conv/pass.h"

namespace torchragged {
namespace conv {
namespace {

Axis forward_axis(const WindowAxis& axis, int64_t weight_stride) {
  return {.taps = axis.kernel,
          .dilation = axis.dilation,
          .start = -axis.before,
          .stride = axis.stride,
          .origin = 0,
          .step = 1,
          .weight_start = 0,
          .weight_step = weight_stride};
}

// Input i receives tap t when i + before - t * dilation is a multiple of the stride. Taps `period`
// apart reach the same inputs; taken backwards, they are a convolution of stride 1.
std::vector<Axis> backward_axes(const WindowAxis& axis, int64_t weight_stride) {
  const int64_t stride = axis.stride, common = std::gcd(axis.stride, axis.dilation);
  const int64_t period = stride / common;
  std::vector<Axis> axes;
  for (int64_t last = axis.kernel - 1; last >= 0 && last >= axis.kernel - period; --last) {
    const int64_t reach = last * axis.dilation - axis.before;
    const int64_t origin = (reach % stride + stride) % stride;
    axes.push_back({.taps = last / period + 1,
                    .dilation = axis.dilation / common,
                    .start = (origin - reach) / stride,
                    .stride = 1,
                    .origin = origin,
                    .step = stride,
                    .weight_start = last * weight_stride,
                    .weight_step = -period * weight_stride});
  }
  return axes;
}

Pass forward_pass(const ConvLayer& layer, const void* input) {
  Pass pass{};
  pass.from = layer.source;
  pass.to = layer.target;
  pass.phases = {{forward_axis(layer.window.z, layer.stride_z),
                  forward_axis(layer.window.y, layer.stride_y),
                  forward_axis(layer.window.x, layer.stride_x)}};
  const auto keeps = [](const WindowAxis& axis) {
    return axis.before + axis.after + 1 == axis.span();
  };
  pass.same_sizes = keeps(layer.window.z) && keeps(layer.window.y) && keeps(layer.window.x);
  pass.groups = layer.groups;
  pass.inputs = layer.in_channels / layer.groups;
  pass.outputs = layer.out_channels / layer.groups;
  pass.weight_group = pass.outputs * layer.stride_out;
  pass.weight_in = layer.stride_in;
  pass.weight_out = layer.stride_out;
  pass.dtype = layer.dtype;
  pass.input = input;
  return pass;
}

Pass forward_pass(const ConvForward& p, bool pooled) {
  Pass pass = forward_pass(p.layer, p.input);
  pass.weight = p.weight;
  pass.bias = p.bias;
  pass.residual = p.residual;
  pass.activation = p.activation;
  pass.output = p.output;
  pass.pooled = pooled;
  return pass;
}

Pass backward_pass(const ConvInputGrad& p) {
  const Window& window = p.layer.window;
  Pass pass = forward_pass(p.layer, p.output_grad);
  std::swap(pass.from, pass.to);
  std::swap(pass.inputs, pass.outputs);
  std::swap(pass.weight_in, pass.weight_out);
  pass.phases.clear();
  const std::vector<Axis> columns = backward_axes(window.x, p.layer.stride_x);
  const std::vector<Axis> lines = backward_axes(window.y, p.layer.stride_y);
  for (const Axis& z : backward_axes(window.z, p.layer.stride_z)) {
    for (const Axis& y : lines) {
      for (const Axis& x : columns) pass.phases.push_back({z, y, x});
    }
  }
  pass.has_gaps = std::ssize(pass.phases) < pass.phases[0].cell();
  pass.weight = p.weight;
  pass.bias = p.bias;
  pass.output = p.input_grad;
  return pass;
}

void convolve(Context& context, Pass pass) {
  pass.exact = context.option("exact") != 0;
  if (pass.dtype == Dtype::kFloat64) return convolve_direct<double>(context, pass);
  if (pass.exact) return convolve_direct<float>(context, pass);
  if (convolve_planes(context, pass)) return context.note("planes");
  // On its own, a depthwise layer wins back the copy into a band only with a large window.
  const Axis& x = pass.phases[0].x;
  const bool large = pass.groups >= kLanes<float> && x.taps >= 5 && x.stride == 1;
  if (large && convolve_bands(context, {pass, nullptr, nullptr, nullptr})) {
    return context.note("bands");
  }
  if (convolve_winograd(context, pass)) return context.note("Winograd");
  convolve_direct<float>(context, pass);
}

void weight_grad(Context& context, const WeightPass& p) {
  if (p.pass.dtype == Dtype::kFloat64) return weight_grad_direct<double>(context, p);
  if (context.option("exact")) return weight_grad_direct<float>(context, p);
  if (weight_grad_planes(context, p)) return context.note("planes");
  if (weight_grad_winograd(context, p)) return context.note("Winograd");
  weight_grad_direct<float>(context, p);
}

}  // namespace
}  // namespace conv

TR_KERNEL(ConvForward) { conv::convolve(context, conv::forward_pass(p, false)); }

TR_KERNEL(ConvAveragePool) { conv::convolve(context, conv::forward_pass(p.forward, true)); }

TR_KERNEL(ConvGated) {
  conv::Pass pass = conv::forward_pass(p.forward, false);
  pass.gate = p.gate;
  conv::convolve_direct<float>(context, pass);
}

TR_KERNEL(ConvBlock) {
  const auto pass_of = [](const ConvForward& layer) {
    return layer.weight ? conv::forward_pass(layer, false) : conv::Pass{};
  };
  const conv::Pass expand = pass_of(p.expand), depthwise = pass_of(p.depthwise),
                   project = pass_of(p.project);
  *p.served = conv::convolve_bands(context, {.depthwise = depthwise,
                                             .expand = expand.weight ? &expand : nullptr,
                                             .project = project.weight ? &project : nullptr,
                                             .means = p.means});
}

TR_KERNEL(ConvInputGrad) { conv::convolve(context, conv::backward_pass(p)); }

TR_KERNEL(ConvWeightGrad) {
  conv::weight_grad(context, {.pass = conv::forward_pass(p.layer, p.input),
                              .output_grad = p.output_grad,
                              .weight_grad = p.weight_grad});
}

}  // namespace torchragged
