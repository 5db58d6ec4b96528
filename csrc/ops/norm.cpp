#include "common/norm.h"

#include <array>

#include "ops/columns.h"

namespace torchragged {
namespace {

using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

// The layer of one call. Without sizes, all rows are one image, whose table lives here.
class NormCall {
 public:
  NormCall(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
           const OptionalTensor& sizes, int64_t groups, double eps, int64_t activation)
      : call("normalize", x, Items::kLines) {  // A volume comes as one line of all its voxels.
    layer.columns = read_columns(call, sizes ? filled(*sizes, x.size(0)) : whole(x.size(0)));
    const int32_t channels = call.channels();
    call.check(channels >= 1, "expected at least 1 channel");
    call.check(groups >= 1 && channels % groups == 0, channels, " channels do not split into ",
               groups, " groups");
    call.check(eps >= 0, "eps must not be negative, got ", eps);
    layer.weight = call.read("weight", weight, {channels}, wide_type(layer.columns));
    layer.bias = call.read("bias", bias, {channels}, wide_type(layer.columns));
    layer.groups = static_cast<int32_t>(groups);
    layer.eps = eps;
    layer.activation = call.activation(activation);
  }

  Ints per_group() const { return {layer.columns.geometry.count, layer.groups}; }

  Call call;
  NormLayer layer{};

 private:
  Geometry filled(const Tensor& sizes, int64_t rows) {
    const Geometry geometry = call.geometry(sizes, rows);
    call.check(geometry.count >= 1, "expected at least 1 image");
    for (int32_t index = 0; index < geometry.count; ++index) {
      const Image& image = geometry.host[index];
      call.check(image.pixels >= 1, "image ", index, " is ", image.height, "x", image.width,
                 ", which is empty");
    }
    return geometry;
  }

  Geometry whole(int64_t rows) {
    call.check(rows >= 1 && rows <= kMaxPixels, "expected 1 to ", kMaxPixels, " pixels, got ",
               rows);
    const auto pixels = static_cast<int32_t>(rows);
    table_ = {Image{.height = 1, .width = pixels, .offset = 0, .pixels = pixels},
              Image{.height = 0, .width = 0, .offset = pixels, .pixels = 0}};
    return {.images = call.upload(table_.data(), 2),
            .host = table_.data(),
            .count = 1,
            .pixels = pixels};
  }

  std::array<Image, 2> table_{};
};

const double* read_doubles(Call& call, const char* name, const Tensor& tensor, const Ints& shape) {
  return static_cast<const double*>(call.read(name, tensor, shape, ScalarType::Double));
}

ThreeTensors normalize(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                       const OptionalTensor& sizes, int64_t groups, double eps,
                       int64_t activation) {
  NormCall norm(x, weight, bias, sizes, groups, eps, activation);
  Tensor output = norm.call.allocate(per_pixel(norm.layer.columns));
  Tensor mean = norm.call.allocate(norm.per_group(), ScalarType::Double);
  Tensor variance = norm.call.allocate(norm.per_group(), ScalarType::Double);
  norm.call.run(NormForward{.layer = norm.layer,
                            .output = output.data_ptr(),
                            .mean = static_cast<double*>(mean.data_ptr()),
                            .variance = static_cast<double*>(variance.data_ptr()),
                            .running = {}});
  return {output, mean, variance};
}

ThreeTensors normalize_backward(const Tensor& grad, const Tensor& mean, const Tensor& variance,
                                bool needs_input_grad, const Tensor& x,
                                const OptionalTensor& weight, const OptionalTensor& bias,
                                const OptionalTensor& sizes, int64_t groups, double eps,
                                int64_t activation) {
  NormCall norm(x, weight, bias, sizes, groups, eps, activation);
  Call& call = norm.call;
  Columns& columns = norm.layer.columns;
  columns.other = call.read("grad", grad, per_pixel(columns));
  Tensor input_grad = call.allocate({needs_input_grad ? x.size(0) : 0, columns.channels});
  Tensor weight_grad = call.allocate(per_image(columns), wide_type(columns));
  Tensor bias_grad = call.allocate(per_image(columns), wide_type(columns));
  call.run(NormBackward{.layer = norm.layer,
                        .mean = read_doubles(call, "mean", mean, norm.per_group()),
                        .variance = read_doubles(call, "variance", variance, norm.per_group()),
                        .input_grad = needs_input_grad ? input_grad.data_ptr() : nullptr,
                        .weight_grad = weight_grad.data_ptr(),
                        .bias_grad = bias_grad.data_ptr()});
  return {input_grad, weight_grad, bias_grad};
}

RunningAverages running_averages(const Call& call, const Tensor& mean, const Tensor& variance,
                                 int64_t pixels, double momentum) {
  call.check(mean.defined(), "running_mean is missing");
  call.expect("running_mean", mean, {call.channels()}, mean.scalar_type());
  call.expect("running_var", variance, {call.channels()}, mean.scalar_type());
  call.check(pixels > 1, "an unbiased variance needs more than 1 value per channel, got ", pixels);
  return {.mean = mean.data_ptr(),
          .variance = variance.data_ptr(),
          .mean_stride = mean.stride(0),
          .variance_stride = variance.stride(0),
          .dtype = call.dtype(mean.scalar_type()),
          .momentum = momentum,
          .unbiasing = static_cast<double>(pixels) / static_cast<double>(pixels - 1)};
}

void update_running_stats(const Tensor& running_mean, const Tensor& running_var, const Tensor& mean,
                          const Tensor& var, int64_t pixels, double momentum) {
  check(running_mean.defined() && running_mean.dim() == 1,
        "update_running_stats: running_mean must have one dimension");
  Call call("update_running_stats", torch::stable::unsqueeze(running_mean, 0));
  const int32_t channels = call.channels();
  call.run(
      RunningStats{.running = running_averages(call, running_mean, running_var, pixels, momentum),
                   .mean = read_doubles(call, "mean", mean, {1, channels}),
                   .variance = read_doubles(call, "var", var, {1, channels}),
                   .channels = channels});
}

int64_t channels_of(const Tensor& x) { return x.defined() && x.dim() == 2 ? x.size(1) : 0; }

// `normalize` over all rows and `update_running_stats` in the launches of the first. The second
// result has a row of means and one of variances.
std::tuple<Tensor, Tensor> batch_norm(const Tensor& x, const OptionalTensor& weight,
                                      const OptionalTensor& bias, double eps,
                                      const OptionalTensor& running_mean,
                                      const OptionalTensor& running_var, double momentum) {
  const int64_t channels = channels_of(x);
  NormCall norm(x, weight, bias, std::nullopt, channels, eps, 0);
  Call& call = norm.call;
  call.check(running_mean.has_value() == running_var.has_value(),
             "a running mean and variance come together");
  RunningAverages running{};
  if (running_mean && running_var) {
    running = running_averages(call, *running_mean, *running_var, x.size(0), momentum);
  }
  Tensor output = call.allocate(per_pixel(norm.layer.columns));
  Tensor moments = call.allocate({2, channels}, ScalarType::Double);
  auto* mean = static_cast<double*>(moments.data_ptr());
  call.run(NormForward{.layer = norm.layer,
                       .output = output.data_ptr(),
                       .mean = mean,
                       .variance = mean + channels,
                       .running = running});
  return {output, moments};
}

ThreeTensors batch_norm_backward(const Tensor& grad, const Tensor& moments, bool needs_input_grad,
                                 const Tensor& x, const OptionalTensor& weight, double eps) {
  const int64_t channels = channels_of(x);
  NormCall norm(x, weight, std::nullopt, std::nullopt, channels, eps, 0);
  Call& call = norm.call;
  Columns& columns = norm.layer.columns;
  columns.other = call.read("grad", grad, per_pixel(columns));
  const double* mean = read_doubles(call, "moments", moments, {2, channels});
  Tensor input_grad = call.allocate({needs_input_grad ? x.size(0) : 0, channels});
  Tensor weight_grad = call.allocate({channels}, wide_type(columns));
  Tensor bias_grad = call.allocate({channels}, wide_type(columns));
  call.run(NormBackward{.layer = norm.layer,
                        .mean = mean,
                        .variance = mean + channels,
                        .input_grad = needs_input_grad ? input_grad.data_ptr() : nullptr,
                        .weight_grad = weight_grad.data_ptr(),
                        .bias_grad = bias_grad.data_ptr()});
  return {input_grad, weight_grad, bias_grad};
}

}  // namespace

#define TR_NORM_SIGNATURE                                                          \
  "Tensor x, Tensor? weight, Tensor? bias, Tensor? sizes, int groups, float eps, " \
  "int activation) -> (Tensor, Tensor, Tensor)"

TR_OP(normalize, "(" TR_NORM_SIGNATURE)
TR_OP(normalize_backward,
      "(Tensor grad, Tensor mean, Tensor variance, bool needs_input_grad, " TR_NORM_SIGNATURE)
TR_OP(batch_norm,
      "(Tensor x, Tensor? weight, Tensor? bias, float eps, Tensor(a!)? running_mean, "
      "Tensor(b!)? running_var, float momentum) -> (Tensor, Tensor)")
TR_OP(batch_norm_backward,
      "(Tensor grad, Tensor moments, bool needs_input_grad, Tensor x, Tensor? weight, float eps) "
      "-> (Tensor, Tensor, Tensor)")
TR_OP(update_running_stats,
      "(Tensor(a!) running_mean, Tensor(b!) running_var, Tensor mean, Tensor var, SymInt pixels, "
      "float momentum) -> ()")

}  // namespace torchragged
