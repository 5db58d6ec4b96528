#include "common/conv.h"

#include "common/reduce.h"
#include "ops/call.h"
#include "ops/window.h"

namespace torchragged {
namespace {

constexpr int64_t kMaxFilterElements = 1 << 30;  // Kernels count taps * channels in 32 bits.

// Everything but the weight's strides.
ConvLayer make_layer(const Call& call, const Geometry& source, const Geometry& target,
                     const Ints& fields, int64_t in_channels, int64_t out_channels, int64_t groups,
                     bool allow_tf32) {
  const Window window = call.window(fields);
  call.check(groups >= 1 && in_channels >= 1 && out_channels >= 1 && in_channels % groups == 0 &&
                 out_channels % groups == 0,
             in_channels, " input and ", out_channels, " output channels do not split into ",
             groups, " groups");
  const int64_t taps = int64_t{window.y.kernel} * window.x.kernel;
  call.check(std::max(in_channels, out_channels) <= kMaxFilterElements / taps,
             "kernel area times channels is past the limit of ", kMaxFilterElements);
  call.check(source.count == target.count, "there are ", source.count, " input sizes but ",
             target.count, " output sizes");
  for (int32_t index = 0; index < source.count; ++index) {
    const Image &in = source.host[index], &out = target.host[index];
    call.check(output_size(window.y, in.height) == out.height &&
                   output_size(window.x, in.width) == out.width,
               "this window does not turn image ", index, " of ", in.height, "x", in.width,
               " into ", out.height, "x", out.width);
  }
  ConvLayer layer{};
  layer.source = source;
  layer.target = target;
  layer.window = window;
  layer.in_channels = static_cast<int32_t>(in_channels);
  layer.out_channels = static_cast<int32_t>(out_channels);
  layer.groups = static_cast<int32_t>(groups);
  layer.dtype = call.dtype();
  layer.allow_tf32 = allow_tf32 && !call.option("exact");
  return layer;
}

Ints weight_shape(const ConvLayer& layer) {
  return {layer.out_channels, layer.in_channels / layer.groups, layer.window.y.kernel,
          layer.window.x.kernel};
}

void attach_weight(const Call& call, ConvLayer& layer, const Tensor& weight) {
  call.expect("weight", weight, weight_shape(layer));
  layer.stride_out = weight.stride(0);
  layer.stride_in = weight.stride(1);
  layer.stride_y = weight.stride(2);
  layer.stride_x = weight.stride(3);
}

void check_weight_rank(const Call& call, const Tensor& weight) {
  call.check(weight.defined() && weight.dim() == 4, "weight must have 4 dimensions");
}

// The pooled kernels cut their sums at rows of the batch, and ImageSum at rows of the image.
void convolve_then_average(Call& call, ConvForward p) {
  void* means = p.output;
  const Tensor map = call.allocate({p.layer.target.pixels, p.layer.out_channels});
  p.output = map.data_ptr();
  call.run(p);
  Columns columns{};
  columns.geometry = p.layer.target;
  columns.channels = p.layer.out_channels;
  columns.dtype = p.layer.dtype;
  columns.x = p.output;
  call.run(ImageSum{.columns = columns, .average = true, .sum = means});
}

template <bool kPooled>
Tensor convolve(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                const OptionalTensor& residual, const Tensor& sizes, const Tensor& out_sizes,
                int64_t out_pixels, const Ints& window, int64_t groups, int64_t activation,
                bool allow_tf32) {
  Call call("conv2d", input);
  check_weight_rank(call, weight);
  ConvForward p{};
  p.layer =
      make_layer(call, call.geometry(sizes, input.size(0)), call.geometry(out_sizes, out_pixels),
                 window, call.channels(), weight.size(0), groups, allow_tf32);
  call.check(weight.size(1) == call.channels() / groups, "the weight takes ", weight.size(1),
             " channels in each of ", groups, " groups, but the batch has ", call.channels(),
             " channels");
  attach_weight(call, p.layer, weight);
  const int64_t channels = p.layer.out_channels;
  p.input = call.read_main_operand();
  p.weight = weight.const_data_ptr();
  p.bias = call.read("bias", bias, {channels});
  p.residual = call.read("residual", residual, {out_pixels, channels});
  p.activation = call.activation(activation);
  Tensor output = call.allocate({kPooled ? p.layer.target.count : out_pixels, channels});
  p.output = output.data_ptr();
  if (!kPooled) {
    call.run(p);
  } else if (call.option("exact")) {
    convolve_then_average(call, p);
  } else {
    call.run(ConvAveragePool{.forward = p});
  }
  return output;
}

constexpr auto& conv2d = convolve<false>;
constexpr auto& conv2d_avg_pool = convolve<true>;

Tensor conv2d_input_grad(const Tensor& output_grad, const Tensor& weight,
                         const OptionalTensor& bias, const Tensor& sizes, const Tensor& out_sizes,
                         int64_t pixels, const Ints& window, int64_t groups, bool allow_tf32) {
  Call call("conv2d_input_grad", output_grad);
  check_weight_rank(call, weight);
  call.check(groups >= 1 && groups <= call.channels() && weight.size(1) <= kMaxFilterElements,
             "a weight of ", weight.size(1), " channels in each of ", groups,
             " groups does not fit a batch of ", call.channels(), " channels");
  ConvInputGrad p{};
  p.layer =
      make_layer(call, call.geometry(sizes, pixels), call.geometry(out_sizes, output_grad.size(0)),
                 window, weight.size(1) * groups, call.channels(), groups, allow_tf32);
  attach_weight(call, p.layer, weight);
  p.output_grad = call.read_main_operand();
  p.weight = weight.const_data_ptr();
  p.bias = call.read("bias", bias, {p.layer.in_channels});
  Tensor input_grad = call.allocate({pixels, p.layer.in_channels});
  p.input_grad = input_grad.data_ptr();
  call.run(p);
  return input_grad;
}

Tensor conv2d_weight_grad(const Tensor& input, const Tensor& output_grad, const Tensor& sizes,
                          const Tensor& out_sizes, const Ints& window, int64_t groups,
                          bool channels_last, bool allow_tf32) {
  Call call("conv2d_weight_grad", input);
  call.check(output_grad.defined() && output_grad.dim() == 2, "output_grad must have 2 dimensions");
  ConvWeightGrad p{};
  p.layer = make_layer(call, call.geometry(sizes, input.size(0)),
                       call.geometry(out_sizes, output_grad.size(0)), window, call.channels(),
                       output_grad.size(1), groups, allow_tf32);
  p.input = call.read_main_operand();
  p.output_grad =
      call.read("output_grad", output_grad, {p.layer.target.pixels, p.layer.out_channels});
  const Ints shape = weight_shape(p.layer);
  const int64_t in = shape[1], height = shape[2], width = shape[3];
  const Ints strides = channels_last ? Ints{height * width * in, 1, width * in, in}
                                     : Ints{in * height * width, height * width, width, 1};
  Tensor weight_grad = call.allocate_strided(shape, strides, input.scalar_type());
  attach_weight(call, p.layer, weight_grad);
  p.weight_grad = weight_grad.data_ptr();
  call.run(p);
  return weight_grad;
}

}  // namespace

#define TR_CONV_SIGNATURE                                                           \
  "(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, Tensor sizes, "    \
  "Tensor out_sizes, SymInt out_pixels, int[] window, int groups, int activation, " \
  "bool allow_tf32) -> Tensor"

TR_OP(conv2d, TR_CONV_SIGNATURE)
TR_OP(conv2d_avg_pool, TR_CONV_SIGNATURE)
TR_OP(conv2d_input_grad,
      "(Tensor output_grad, Tensor weight, Tensor? bias, Tensor sizes, Tensor out_sizes, "
      "SymInt pixels, int[] window, int groups, bool allow_tf32) -> Tensor")
TR_OP(conv2d_weight_grad,
      "(Tensor input, Tensor output_grad, Tensor sizes, Tensor out_sizes, int[] window, "
      "int groups, bool channels_last, bool allow_tf32) -> Tensor")

}  // namespace torchragged
