#include "common/reduce.h"
#include "ops/conv_layer.h"

namespace torchragged {
namespace {

Ints dense_strides(const Ints& shape, bool channels_last) {
  Ints strides(shape.size(), 1);
  int64_t stride = channels_last ? shape[1] : 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (axis == 1 && channels_last) continue;
    strides[axis] = std::exchange(stride, stride * shape[axis]);
  }
  return strides;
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

template <int kSides, bool kPooled>
Tensor convolve(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                const OptionalTensor& residual, const Tensor& sizes, const Tensor& out_sizes,
                int64_t out_pixels, const Ints& window, int64_t groups, int64_t activation,
                bool allow_tf32) {
  Call call(kSides == 2 ? "conv2d" : "conv3d", input);
  check_weight_rank(call, weight, kSides);
  ConvForward p{};
  p.layer = make_layer(call, kSides, call.geometry(sizes, input.size(0), kSides),
                       call.geometry(out_sizes, out_pixels, kSides), window, call.channels(),
                       weight.size(0), groups, allow_tf32);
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

template <int kSides>
Tensor input_grad(const Tensor& output_grad, const Tensor& weight, const OptionalTensor& bias,
                  const Tensor& sizes, const Tensor& out_sizes, int64_t pixels, const Ints& window,
                  int64_t groups, bool allow_tf32) {
  Call call(kSides == 2 ? "conv2d_input_grad" : "conv3d_input_grad", output_grad);
  check_weight_rank(call, weight, kSides);
  call.check(groups >= 1 && groups <= call.channels() && weight.size(1) <= kMaxFilterElements,
             "a weight of ", weight.size(1), " channels in each of ", groups,
             " groups does not fit a batch of ", call.channels(), " channels");
  ConvInputGrad p{};
  p.layer = make_layer(call, kSides, call.geometry(sizes, pixels, kSides),
                       call.geometry(out_sizes, output_grad.size(0), kSides), window,
                       weight.size(1) * groups, call.channels(), groups, allow_tf32);
  attach_weight(call, p.layer, weight);
  p.output_grad = call.read_main_operand();
  p.weight = weight.const_data_ptr();
  p.bias = call.read("bias", bias, {p.layer.in_channels});
  Tensor input_grad = call.allocate({pixels, p.layer.in_channels});
  p.input_grad = input_grad.data_ptr();
  call.run(p);
  return input_grad;
}

template <int kSides>
Tensor weight_grad(const Tensor& input, const Tensor& output_grad, const Tensor& sizes,
                   const Tensor& out_sizes, const Ints& window, int64_t groups, bool channels_last,
                   bool allow_tf32) {
  Call call(kSides == 2 ? "conv2d_weight_grad" : "conv3d_weight_grad", input);
  call.check(output_grad.defined() && output_grad.dim() == 2, "output_grad must have 2 dimensions");
  ConvWeightGrad p{};
  p.layer = make_layer(call, kSides, call.geometry(sizes, input.size(0), kSides),
                       call.geometry(out_sizes, output_grad.size(0), kSides), window,
                       call.channels(), output_grad.size(1), groups, allow_tf32);
  p.input = call.read_main_operand();
  p.output_grad =
      call.read("output_grad", output_grad, {p.layer.target.pixels, p.layer.out_channels});
  const Ints shape = weight_shape(p.layer);
  Tensor weight_grad =
      call.allocate_strided(shape, dense_strides(shape, channels_last), input.scalar_type());
  attach_weight(call, p.layer, weight_grad);
  p.weight_grad = weight_grad.data_ptr();
  call.run(p);
  return weight_grad;
}

constexpr auto &conv2d = convolve<2, false>, &conv3d = convolve<3, false>;
constexpr auto &conv2d_avg_pool = convolve<2, true>, &conv3d_avg_pool = convolve<3, true>;
constexpr auto &conv2d_input_grad = input_grad<2>, &conv3d_input_grad = input_grad<3>;
constexpr auto &conv2d_weight_grad = weight_grad<2>, &conv3d_weight_grad = weight_grad<3>;

}  // namespace

#define TR_CONV_SIGNATURE                                                           \
  "(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, Tensor sizes, "    \
  "Tensor out_sizes, SymInt out_pixels, int[] window, int groups, int activation, " \
  "bool allow_tf32) -> Tensor"
#define TR_INPUT_GRAD_SIGNATURE                                                        \
  "(Tensor output_grad, Tensor weight, Tensor? bias, Tensor sizes, Tensor out_sizes, " \
  "SymInt pixels, int[] window, int groups, bool allow_tf32) -> Tensor"
#define TR_WEIGHT_GRAD_SIGNATURE                                                      \
  "(Tensor input, Tensor output_grad, Tensor sizes, Tensor out_sizes, int[] window, " \
  "int groups, bool channels_last, bool allow_tf32) -> Tensor"

TR_OP(conv2d, TR_CONV_SIGNATURE)
TR_OP(conv3d, TR_CONV_SIGNATURE)
TR_OP(conv2d_avg_pool, TR_CONV_SIGNATURE)
TR_OP(conv3d_avg_pool, TR_CONV_SIGNATURE)
TR_OP(conv2d_input_grad, TR_INPUT_GRAD_SIGNATURE)
TR_OP(conv3d_input_grad, TR_INPUT_GRAD_SIGNATURE)
TR_OP(conv2d_weight_grad, TR_WEIGHT_GRAD_SIGNATURE)
TR_OP(conv3d_weight_grad, TR_WEIGHT_GRAD_SIGNATURE)

}  // namespace torchragged
