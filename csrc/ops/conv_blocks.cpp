// Several layers of a fused model in one kernel. They are for inference on the CPU in float32.
#include "ops/conv_layer.h"

namespace torchragged {
namespace {

struct Layer {
  const Tensor& weight;
  const OptionalTensor& bias;
  int64_t activation;
  Ints window = {1, 1, 1, 0, 0, 1, 1, 1, 0, 0};
  int64_t groups = 1;
};

ConvForward forward_of(Call& call, const Layer& layer, int64_t channels, const Geometry& source,
                       const Geometry& target) {
  call.check(layer.weight.is_cpu() && call.dtype() == Dtype::kFloat32,
             "it is for float32 on the CPU");
  check_weight_rank(call, layer.weight, 2);
  ConvForward p{};
  p.layer = make_layer(call, 2, source, target, layer.window, channels, layer.weight.size(0),
                       layer.groups, false);
  attach_weight(call, p.layer, layer.weight);
  p.weight = layer.weight.const_data_ptr();
  p.bias = call.read("bias", layer.bias, {p.layer.out_channels});
  p.activation = call.activation(layer.activation);
  return p;
}

Tensor attach_output(Call& call, ConvForward& p, const OptionalTensor& residual) {
  const Ints shape{p.layer.target.pixels, p.layer.out_channels};
  Tensor output = call.allocate(shape);
  p.residual = call.read("residual", residual, shape);
  p.output = output.data_ptr();
  return output;
}

Tensor conv2d_gated(const Tensor& input, const Tensor& gate, const Tensor& weight,
                    const OptionalTensor& bias, const OptionalTensor& residual, const Tensor& sizes,
                    int64_t activation) {
  Call call("conv2d", input);
  const Geometry geometry = call.geometry(sizes, input.size(0));
  ConvGated p{
      .forward = forward_of(call, {weight, bias, activation}, call.channels(), geometry, geometry),
      .gate = call.read("gate", gate, {geometry.count, call.channels()})};
  p.forward.input = call.read_main_operand();
  Tensor output = attach_output(call, p.forward, residual);
  call.run(p);
  return output;
}

// The output and, if `averaged`, the means. An output without rows says that no kernel fits.
std::tuple<Tensor, Tensor> conv2d_block(
    const Tensor& input, const OptionalTensor& expand_weight, const OptionalTensor& expand_bias,
    const Tensor& weight, const OptionalTensor& bias, const OptionalTensor& project_weight,
    const OptionalTensor& project_bias, const OptionalTensor& residual, const Tensor& sizes,
    const Tensor& inner_sizes, const Tensor& out_sizes, int64_t inner_pixels, int64_t out_pixels,
    const Ints& expand_window, const Ints& window, const Ints& activations, bool averaged) {
  Call call("conv2d", input);
  call.check(activations.size() == 3, "a block has three activations");
  const Geometry source = call.geometry(sizes, input.size(0));
  const Geometry inner = expand_weight ? call.geometry(inner_sizes, inner_pixels) : source;
  const Geometry target = call.geometry(out_sizes, out_pixels);
  int64_t channels = call.channels(), served = 0;
  ConvBlock p{};
  if (expand_weight) {
    p.expand = forward_of(call, {*expand_weight, expand_bias, activations[0], expand_window},
                          channels, source, inner);
    channels = p.expand.layer.out_channels;
  }
  p.depthwise =
      forward_of(call, {weight, bias, activations[1], window, channels}, channels, inner, target);
  call.check(p.depthwise.layer.out_channels == channels, "a block's middle layer is depthwise");
  if (project_weight) {
    p.project =
        forward_of(call, {*project_weight, project_bias, activations[2]}, channels, target, target);
  }
  (expand_weight ? p.expand : p.depthwise).input = call.read_main_operand();
  const Tensor output = attach_output(call, project_weight ? p.project : p.depthwise, residual);
  const Tensor means = call.allocate({averaged ? target.count : 0, channels});
  p.means = averaged ? static_cast<float*>(means.data_ptr()) : nullptr;
  p.served = &served;
  call.run(p);
  return {served ? output : call.allocate({0, output.size(1)}), means};
}

}  // namespace

TR_CPU_OP(
    conv2d_gated,
    "(Tensor input, Tensor gate, Tensor weight, Tensor? bias, Tensor? residual, Tensor sizes, "
    "int activation) -> Tensor")
TR_CPU_OP(
    conv2d_block,
    "(Tensor input, Tensor? expand_weight, Tensor? expand_bias, Tensor weight, Tensor? bias, "
    "Tensor? project_weight, Tensor? project_bias, Tensor? residual, Tensor sizes, "
    "Tensor inner_sizes, Tensor out_sizes, int inner_pixels, int out_pixels, "
    "int[] expand_window, int[] window, int[] activations, bool averaged) -> (Tensor, Tensor)")

}  // namespace torchragged
