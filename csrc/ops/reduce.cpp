#include "common/reduce.h"

#include "ops/columns.h"

namespace torchragged {
namespace {

using TwoTensors = std::tuple<Tensor, Tensor>;

template <class Params>
void run_unless_empty(Call& call, const Tensor& result, const Params& params) {
  if (result.numel() > 0) call.run(params);
}

Tensor image_sum(const Tensor& x, const OptionalTensor& factor, const Tensor& sizes, bool average) {
  Call call("image_sum", x, Items::kLines);
  Columns columns = read_columns(call, call.geometry(sizes, x.size(0)));
  columns.other = call.read("factor", factor, per_pixel(columns));
  Tensor sum = call.allocate(per_image(columns), average ? x.scalar_type() : wide_type(columns));
  run_unless_empty(call, sum,
                   ImageSum{.columns = columns, .average = average, .sum = sum.data_ptr()});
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
  Call call("image_moments", x, Items::kLines);
  const Columns columns = read_columns(call, call.geometry(sizes, x.size(0)));
  Tensor mean = call.allocate(per_image(columns), ScalarType::Double);
  Tensor variance = call.allocate(per_image(columns), ScalarType::Double);
  run_unless_empty(call, mean,
                   ImageMoments{.columns = columns,
                                .mean = static_cast<double*>(mean.data_ptr()),
                                .variance = static_cast<double*>(variance.data_ptr())});
  return {mean, variance};
}

TwoTensors image_max(const Tensor& x, const Tensor& sizes, bool last_nan, bool allow_empty) {
  Call call("image_max", x, Items::kLines);
  const Columns columns = read_columns(call, call.geometry(sizes, x.size(0)));
  for (int32_t index = 0; !allow_empty && index < columns.geometry.count; ++index) {
    const Image& image = columns.geometry.host[index];
    call.check(image.pixels > 0, "image ", index, " is ", image.height, "x", image.width,
               ", and an empty image has no maximum or minimum");
  }
  Tensor values = call.allocate(per_image(columns));
  Tensor indices = call.allocate(per_image(columns), ScalarType::Long);
  run_unless_empty(call, values,
                   ImageMax{.columns = columns,
                            .last_nan = last_nan,
                            .values = values.data_ptr(),
                            .indices = static_cast<int64_t*>(indices.data_ptr())});
  return {values, indices};
}

// Takes the rows that `indices` name within each image, or if transposed puts them among zeros.
Tensor image_pick(const Tensor& x, const Tensor& indices, const Tensor& sizes, int64_t pixels,
                  bool transposed) {
  Call call("image_pick", x, Items::kLines);
  const Columns columns = read_columns(call, call.geometry(sizes, pixels));
  call.expect("x", x, transposed ? per_image(columns) : per_pixel(columns));
  const void* rows = call.read("indices", indices, per_image(columns), ScalarType::Long);
  Tensor output = call.allocate(transposed ? per_pixel(columns) : per_image(columns));
  torch::stable::zero_(output);
  run_unless_empty(call, output,
                   ImagePick{.columns = columns,
                             .indices = static_cast<const int64_t*>(rows),
                             .transposed = transposed,
                             .output = output.data_ptr()});
  return output;
}

Tensor image_expand(const Tensor& values, const Tensor& sizes, int64_t pixels) {
  Call call("image_expand", values, Items::kLines);
  const Geometry geometry = call.geometry(sizes, pixels);
  call.expect("values", values, {geometry.count, call.channels()});
  Tensor output = call.allocate({pixels, call.channels()});
  run_unless_empty(
      call, output,
      ImageExpand{.geometry = geometry,
                  .row_bytes = call.channels() * static_cast<int32_t>(values.element_size()),
                  .values = call.read_main_operand(),
                  .output = output.data_ptr()});
  return output;
}

Tensor image_affine(const Tensor& x, const OptionalTensor& scale, const OptionalTensor& shift,
                    const Tensor& sizes) {
  Call call("image_affine", x, Items::kLines);
  Columns columns = read_columns(call, call.geometry(sizes, x.size(0)));
  columns.tables[0] = call.read("scale", scale, per_image(columns), wide_type(columns));
  columns.tables[1] = call.read("shift", shift, per_image(columns), wide_type(columns));
  Tensor output = call.allocate(per_pixel(columns));
  run_unless_empty(call, output, ImageAffine{.columns = columns, .output = output.data_ptr()});
  return output;
}

Tensor divide_by_pixels(const Tensor& values, const Tensor& sizes, int64_t pixels) {
  Call call("divide_by_pixels", values, Items::kLines);
  const Columns columns = read_columns(call, call.geometry(sizes, pixels));
  call.expect("values", values, per_image(columns));
  Tensor output = call.allocate(per_image(columns));
  run_unless_empty(call, output, DivideByPixels{.columns = columns, .output = output.data_ptr()});
  return output;
}

}  // namespace

TR_OP(image_sum, "(Tensor x, Tensor? factor, Tensor sizes, bool average) -> Tensor")
TR_OP(masked_sum, "(Tensor x, Tensor mask, Tensor sizes) -> (Tensor, Tensor)")
TR_OP(image_moments, "(Tensor x, Tensor sizes) -> (Tensor, Tensor)")
TR_OP(image_max,
      "(Tensor x, Tensor sizes, bool last_nan=False, bool allow_empty=False) -> (Tensor, Tensor)")
TR_OP(image_pick,
      "(Tensor x, Tensor indices, Tensor sizes, SymInt pixels, bool transposed) -> Tensor")
TR_OP(image_expand, "(Tensor values, Tensor sizes, SymInt pixels) -> Tensor")
TR_OP(image_affine, "(Tensor x, Tensor? scale, Tensor? shift, Tensor sizes) -> Tensor")
TR_OP(divide_by_pixels, "(Tensor values, Tensor sizes, SymInt pixels) -> Tensor")

}  // namespace torchragged
