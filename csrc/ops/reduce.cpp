#include "common/reduce.h"

#include "ops/columns.h"

namespace torchragged {
namespace {

using TwoTensors = std::tuple<Tensor, Tensor>;

Tensor image_sum(const Tensor& x, const OptionalTensor& factor, const Tensor& sizes, bool average) {
  Call call("image_sum", x);
  Columns columns = read_columns(call, call.geometry(sizes, x.size(0)));
  columns.other = call.read("factor", factor, per_pixel(columns));
  Tensor sum = call.allocate(per_image(columns), average ? x.scalar_type() : wide_type(columns));
  call.run(ImageSum{.columns = columns, .average = average, .sum = sum.data_ptr()});
  return sum;
}

TwoTensors masked_sum(const Tensor& x, const Tensor& mask, const Tensor& sizes) {
  Call call("global_avg_pool", x);
  Columns columns = read_columns(call, call.geometry(sizes, x.size(0)));
  const ScalarType wide = wide_type(columns);
  columns.other_has_one_channel = mask.defined() && mask.dim() == 2 && mask.size(1) == 1;
  columns.other = call.read(
      "mask", mask, {x.size(0), columns.other_has_one_channel ? 1 : columns.channels}, wide);
  Tensor sum = call.allocate(per_image(columns), wide);
  Tensor weight = call.allocate(per_image(columns), wide);
  call.run(MaskedSum{.columns = columns, .sum = sum.data_ptr(), .weight = weight.data_ptr()});
  return {sum, weight};
}

TwoTensors image_moments(const Tensor& x, const Tensor& sizes) {
  Call call("image_moments", x);
  const Columns columns = read_columns(call, call.geometry(sizes, x.size(0)));
  Tensor mean = call.allocate(per_image(columns), ScalarType::Double);
  Tensor variance = call.allocate(per_image(columns), ScalarType::Double);
  call.run(ImageMoments{.columns = columns,
                        .mean = static_cast<double*>(mean.data_ptr()),
                        .variance = static_cast<double*>(variance.data_ptr())});
  return {mean, variance};
}

TwoTensors image_max(const Tensor& x, const Tensor& sizes) {
  Call call("image_max", x);
  const Columns columns = read_columns(call, call.geometry(sizes, x.size(0)));
  Tensor values = call.allocate(per_image(columns));
  Tensor indices = call.allocate(per_image(columns), ScalarType::Long);
  call.run(ImageMax{.columns = columns,
                    .values = values.data_ptr(),
                    .indices = static_cast<int64_t*>(indices.data_ptr())});
  return {values, indices};
}

Tensor image_affine(const Tensor& x, const OptionalTensor& scale, const OptionalTensor& shift,
                    const Tensor& sizes) {
  Call call("image_affine", x);
  Columns columns = read_columns(call, call.geometry(sizes, x.size(0)));
  columns.tables[0] = call.read("scale", scale, per_image(columns), wide_type(columns));
  columns.tables[1] = call.read("shift", shift, per_image(columns), wide_type(columns));
  Tensor output = call.allocate(per_pixel(columns));
  call.run(ImageAffine{.columns = columns, .output = output.data_ptr()});
  return output;
}

Tensor divide_by_pixels(const Tensor& values, const Tensor& sizes, int64_t pixels) {
  Call call("divide_by_pixels", values);
  const Columns columns = read_columns(call, call.geometry(sizes, pixels));
  call.expect("values", values, per_image(columns));
  Tensor output = call.allocate(per_image(columns));
  call.run(DivideByPixels{.columns = columns, .output = output.data_ptr()});
  return output;
}

}  // namespace

TR_OP(image_sum, "(Tensor x, Tensor? factor, Tensor sizes, bool average) -> Tensor")
TR_OP(masked_sum, "(Tensor x, Tensor mask, Tensor sizes) -> (Tensor, Tensor)")
TR_OP(image_moments, "(Tensor x, Tensor sizes) -> (Tensor, Tensor)")
TR_OP(image_max, "(Tensor x, Tensor sizes) -> (Tensor, Tensor)")
TR_OP(image_affine, "(Tensor x, Tensor? scale, Tensor? shift, Tensor sizes) -> Tensor")
TR_OP(divide_by_pixels, "(Tensor values, Tensor sizes, SymInt pixels) -> Tensor")

}  // namespace torchragged
