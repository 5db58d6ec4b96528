#include "common/sample.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/boxes.h"
#include "ops/call.h"

namespace torchragged {
namespace {

ScalarType wide_type(const Call& call) {
  return call.dtype() == Dtype::kFloat64 ? ScalarType::Double : ScalarType::Float;
}

// The CUDA kernels have no atomics, so a pixel looks its terms up in a sorted list.
bool needs_sorting(const Call& call, const Tensor& operand) {
  return operand.is_cuda() || call.option("emulated");
}

// The values and their former places.
std::array<Tensor, 2> stable_sort(const Tensor& keys) {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  std::array<StableIValue, 4> stack{from(keys), from(std::optional<bool>(true)), from(int64_t{0}),
                                    from(false)};
  STABLE_TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::sort", "stable", stack.data(), TORCH_ABI_VERSION));
  return {to<Tensor>(stack[0]), to<Tensor>(stack[1])};
}

// A call on lines takes images without points, but a point needs an image to read.
Geometry images_to_read(Call& call, const Tensor& sizes, int64_t pixels, int sides) {
  const Geometry source = call.geometry(sizes, pixels, sides);
  call.check(source.count <= kMaxImages, "expected at most ", kMaxImages, " images");
  for (int32_t index = 0; index < source.count; ++index) {
    const Image& image = source.host[index];
    call.check(image.pixels > 0, "image ", index, " is empty");
    call.check(std::max({image.height, image.width, image.depth()}) <= kMaxSide, "image ", index,
               " has a side of more than ", kMaxSide);
  }
  return source;
}

// `counts` is [images, 2], with rows whose product is an image's number of points. `settings` are
// the mode, the padding, align_corners and an order for each axis.
Sampler sampler_of(Call& call, const Tensor& grid, const Tensor& sizes, int64_t pixels,
                   const Tensor& counts, const Ints& settings) {
  const auto axes = static_cast<int32_t>(std::ssize(settings) - 3);
  call.check(axes == 2 || axes == 3, "expected 5 settings for images or 6 for volumes");
  call.check(grid.defined() && grid.dim() == 2, "expected a grid of shape [points, axes]");
  const auto is_below = [&](size_t place, auto count) {
    return settings[place] >= 0 && settings[place] < static_cast<int64_t>(count);
  };
  call.check(is_below(0, SampleMode::kCount) && is_below(1, SamplePadding::kCount),
             "unknown mode or padding");
  Sampler sampler{.source = images_to_read(call, sizes, pixels, axes),
                  .points = call.geometry(counts, grid.size(0)),
                  .channels = call.channels(),
                  .axes = axes,
                  .dtype = call.dtype(),
                  .mode = static_cast<SampleMode>(settings[0]),
                  .padding = static_cast<SamplePadding>(settings[1]),
                  .align_corners = settings[2] != 0,
                  .orders = {},
                  .grid = call.read("grid", grid, {grid.size(0), axes}, wide_type(call))};
  call.check(sampler.source.count == sampler.points.count, "got a grid for ", sampler.points.count,
             " images, but there are ", sampler.source.count);
  call.check(axes == 2 || sampler.mode != SampleMode::kCubic, "bicubic takes no volumes");
  for (int32_t axis = 0; axis < axes; ++axis) {
    // A cubic has no derivative past its third.
    sampler.orders[axis] = static_cast<int32_t>(std::clamp<int64_t>(settings[3 + axis], 0, 4));
  }
  return sampler;
}

Tensor sample(const Tensor& x, const Tensor& grid, const Tensor& sizes, const Tensor& counts,
              const Ints& settings) {
  Call call("grid_sample", x, Items::kLines);
  const Sampler sampler = sampler_of(call, grid, sizes, x.size(0), counts, settings);
  Tensor output = call.allocate({grid.size(0), sampler.channels}, wide_type(call));
  if (output.numel() == 0) return output;
  call.run(
      Sample{.sampler = sampler, .input = call.read_main_operand(), .output = output.data_ptr()});
  return output;
}

Tensor sample_slopes(const Tensor& x, const Tensor& grad, const Tensor& grid, const Tensor& sizes,
                     const Tensor& counts, const Ints& settings) {
  Call call("grid_sample", x, Items::kLines);
  const Sampler sampler = sampler_of(call, grid, sizes, x.size(0), counts, settings);
  call.check(sampler.mode != SampleMode::kNearest, "nearest has no slopes");
  const void* grads = call.read("grad", grad, {grid.size(0), sampler.channels}, wide_type(call));
  Tensor output = call.allocate({grid.size(0), sampler.axes}, wide_type(call));
  if (output.numel() == 0) return output;
  call.run(SampleSlopes{.sampler = sampler,
                        .input = call.read_main_operand(),
                        .grad = grads,
                        .output = output.data_ptr()});
  return output;
}

Tensor spread_samples(const Tensor& grad, const Tensor& grid, const Tensor& sizes,
                      const Tensor& counts, const Ints& settings, int64_t pixels) {
  Call call("grid_sample", grad, Items::kLines);
  const Sampler sampler = sampler_of(call, grid, sizes, pixels, counts, settings);
  SpreadSamples spread{};
  spread.sampler = sampler;
  spread.grad = call.read("grad", grad, {grid.size(0), sampler.channels}, wide_type(call));
  Tensor output = call.allocate({pixels, sampler.channels});
  if (output.numel() == 0) return output;
  spread.output = output.data_ptr();
  std::array<Tensor, 2> sorted;
  if (needs_sorting(call, grad) && grid.size(0) > 0) {
    const Tensor cells = call.allocate({grid.size(0)}, ScalarType::Int);
    call.run(SampleCells{.sampler = sampler, .cells = static_cast<int32_t*>(cells.data_ptr())});
    sorted = stable_sort(cells);
    spread.cells = static_cast<const int32_t*>(sorted[0].const_data_ptr());
    spread.order = static_cast<const int64_t*>(sorted[1].const_data_ptr());
  }
  call.run(spread);
  return output;
}

// `matrices` has a row for each image, and `sizes` two or three columns.
Tensor affine_grid(const Tensor& matrices, const Tensor& sizes, int64_t pixels, int64_t units) {
  Call call("affine_grid", matrices, Items::kLines);
  const int32_t axes = sizes.defined() && sizes.dim() == 2 && sizes.size(1) == 3 ? 3 : 2;
  const Geometry geometry = call.geometry(sizes, pixels, axes);
  const int32_t channels = call.channels() / (axes + 1);
  call.expect("theta", matrices, {geometry.count, int64_t{channels} * (axes + 1)}, wide_type(call));
  call.check(units >= 0 && units < static_cast<int64_t>(AffineGrid::Units::kCount),
             "unknown units ", units);
  Tensor output = call.allocate({pixels, channels});
  if (output.numel() == 0) return output;
  call.run(AffineGrid{.geometry = geometry,
                      .axes = axes,
                      .channels = channels,
                      .dtype = call.dtype(),
                      .units = static_cast<AffineGrid::Units>(units),
                      .matrices = call.read_main_operand(),
                      .output = output.data_ptr()});
  return output;
}

// On a card, finding a box without an image would mean a wait.
template <class A>
void check_images_exist(const Call& call, const Boxes& boxes) {
  for (int64_t box = 0; box < boxes.count; ++box) {
    const A image = static_cast<const A*>(boxes.fields)[box * Boxes::kFields];
    call.check(image >= 0 && image < static_cast<A>(boxes.source.count), "box ", box,
               " is for image ", image, ", but there are ", boxes.source.count, " images");
  }
}

// With `transposed`, x is the gradient of the bins.
Tensor pool_boxes(const Tensor& x, const Tensor& fields, const Tensor& sizes, int64_t pixels,
                  bool transposed, int64_t height, int64_t width, double scale, int64_t samples,
                  bool aligned) {
  Call call("roi_align", x, Items::kLines);
  call.check(fields.defined() && fields.dim() == 2, "expected boxes of shape [K, 5]");
  const int64_t count = fields.size(0), channels = call.channels();
  call.check(std::min(height, width) >= 1 && std::max({height, width, samples}) <= kMaxSide,
             "the output size must be 1 to ", kMaxSide, ", and the sampling ratio no more");
  call.check(count <= kMaxPixels / (height * width), "the boxes have more than ", kMaxPixels,
             " bins");
  const int64_t bins = count * height * width;
  const ScalarType wide = wide_type(call);
  const Boxes boxes{.source = images_to_read(call, sizes, pixels, 2),
                    .count = static_cast<int32_t>(count),
                    .channels = call.channels(),
                    .dtype = call.dtype(),
                    .bins = {static_cast<int32_t>(height), static_cast<int32_t>(width)},
                    .samples = static_cast<int32_t>(std::max<int64_t>(samples, 0)),
                    .aligned = aligned,
                    .scale = scale,
                    .fields = call.read("boxes", fields, {count, Boxes::kFields}, wide)};
  if (x.is_cpu() && wide == ScalarType::Double) check_images_exist<double>(call, boxes);
  if (x.is_cpu() && wide == ScalarType::Float) check_images_exist<float>(call, boxes);
  const void* input = transposed ? call.read("grad", x, {bins, channels}, wide)
                                 : call.read("x", x, {pixels, channels});
  Tensor output = call.allocate({transposed ? pixels : bins, channels}, wide);
  if (output.numel() == 0) return output;
  if (!transposed) {
    call.run(PoolBoxes{.boxes = boxes, .input = input, .output = output.data_ptr()});
    return output;
  }
  SpreadBoxes spread{.boxes = boxes, .grad = input, .output = output.data_ptr(), .order = nullptr};
  std::array<Tensor, 2> sorted;
  if (needs_sorting(call, x) && count > 0) {
    sorted = stable_sort(torch::stable::contiguous(torch::stable::select(fields, 1, 0)));
    spread.order = static_cast<const int64_t*>(sorted[1].const_data_ptr());
  }
  call.run(spread);
  return output;
}

}  // namespace

#define TR_SAMPLER "Tensor grid, Tensor sizes, Tensor counts, int[] settings"
TR_OP(sample, "(Tensor x, " TR_SAMPLER ") -> Tensor")
TR_OP(sample_slopes, "(Tensor x, Tensor grad, " TR_SAMPLER ") -> Tensor")
TR_OP(spread_samples, "(Tensor grad, " TR_SAMPLER ", SymInt pixels) -> Tensor")
TR_OP(affine_grid, "(Tensor matrices, Tensor sizes, SymInt pixels, int units) -> Tensor")
TR_OP(pool_boxes,
      "(Tensor x, Tensor boxes, Tensor sizes, SymInt pixels, bool transposed, int height, "
      "int width, float scale, int samples, bool aligned) -> Tensor")

}  // namespace torchragged
