#include "common/resample.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "ops/mapping.h"

namespace torchragged {
namespace {

// Zero, in x's type.
AnyElement element_of(const Call& call, const Tensor& x) {
  AnyElement element{.bytes = {}, .size = static_cast<int32_t>(x.element_size())};
  call.check(element.size <= 16 && (element.size & (element.size - 1)) == 0,
             "cannot copy elements of ", element.size, " bytes");
  return element;
}

double step_of(const Call& call, std::optional<double> scale) {
  if (!scale || *scale <= 0) return 0.0;  // As in PyTorch.
  call.check(*scale >= 1.0 / (2 * kMaxSide) && *scale <= 2.0 * kMaxSide, "a scale of ", *scale,
             " is out of range");
  return 1 / *scale;
}

Resize read_resize(const MappingCall& op, const Tensor& x, bool transposed, int64_t mode,
                   bool align_corners, std::optional<double> scale_y,
                   std::optional<double> scale_x) {
  const Call& call = op.call;
  const auto modes = op.sides == 2 ? Interpolation::kCount : Interpolation::kBicubic;
  call.check(mode >= 0 && mode < static_cast<int64_t>(modes), "unknown mode ", mode);
  const auto interpolation = static_cast<Interpolation>(mode);
  const bool copies = interpolation < Interpolation::kBilinear && !transposed;
  return {.mapping = op.mapping,
          .dtype = copies ? Dtype{} : call.dtype(),
          .element = element_of(call, x),
          .mode = interpolation,
          .align_corners = align_corners,
          .transposed = transposed,
          .steps = {step_of(call, scale_y), step_of(call, scale_x)}};
}

Tensor resize(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes, int64_t out_pixels,
              bool transposed, int64_t mode, bool align_corners, std::optional<double> scale_y,
              std::optional<double> scale_x) {
  MappingCall op("resize", x, sizes, out_sizes, out_pixels, transposed);
  Tensor output = op.allocate_output();
  op.call.run(read_resize(op, x, transposed, mode, align_corners, scale_y, scale_x));
  return output;
}

Tensor resize3d(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes, int64_t out_pixels,
                bool transposed, int64_t mode, bool align_corners, std::optional<double> scale_z,
                std::optional<double> scale_y, std::optional<double> scale_x) {
  MappingCall op("resize3d", x, sizes, out_sizes, out_pixels, transposed, 3);
  Tensor output = op.allocate_output();
  op.call.run(
      Resize3d{.plane = read_resize(op, x, transposed, mode, align_corners, scale_y, scale_x),
               .depth_step = step_of(op.call, scale_z),
               .slices = op.slices});
  return output;
}

// Checks one side of an image's frame, and returns its origin.
int32_t place_frame(const MappingCall& op, Border border, int32_t index, int side, int64_t origin,
                    int64_t step) {
  const Image& in = op.original_input.host[index];
  const int64_t length = op.length(in, side);
  const int64_t shown = op.length(op.original_output.host[index], side);
  const auto require = [&](bool condition, const char* problem) {
    if (!condition) op.call.check(false, "image ", index, " is ", op.describe(in), "; ", problem);
  };
  // A roll may go round any number of times, unlike padding.
  const bool rolls = border == Border::kCircular && shown == length && step == 1;
  const int64_t first = rolls ? origin % length : origin;
  constexpr int64_t kFar = FrameAxis::kMaxPosition;
  require(first >= -kFar && first <= kFar, "its frame starts too far away");
  const int64_t last = first + (shown - 1) * step;
  require(last >= -kFar && last <= kFar, "its frame ends too far away");
  const int64_t beyond = std::max(-std::min(first, last), std::max(first, last) - (length - 1));
  require(border != Border::kReflect || beyond < length,
          "reflection padding must be less than the side that it pads");
  require(border != Border::kCircular || beyond <= length,
          "circular padding must not wrap around more than once");
  return static_cast<int32_t>(first);
}

// The map whose rows and columns are these two sides. `origins` has a row for each image, or one.
// If `inverted`, it leads from the frame back to the image.
FrameMap read_frame(MappingCall& op, Border border, const Ints& origins, const Ints& step,
                    std::array<int, 2> sides, bool inverted) {
  FrameMap map{};
  map.border = border;
  for (const int dimension : {0, 1}) {
    // A longer step can only be right for a single output, where it has no effect.
    constexpr int64_t kLongest = 2 * FrameAxis::kMaxPosition + 1;
    map.steps[dimension] =
        static_cast<int32_t>(std::clamp(step[sides[dimension]], -kLongest, kLongest));
  }
  const int64_t pitch = std::ssize(origins) > op.sides ? op.sides : 0;
  std::vector<Origin> table(op.original_input.count);
  for (int32_t index = 0; index < op.original_input.count; ++index) {
    for (const int dimension : {0, 1}) {
      const int side = sides[dimension];
      table[index].at[dimension] =
          place_frame(op, border, index, side, origins[index * pitch + side], map.steps[dimension]);
      if (inverted) table[index].at[dimension] *= -map.steps[dimension];
    }
  }
  map.origin = table[0];
  if (std::ranges::any_of(table, [&](const Origin& own) { return own != map.origin; })) {
    map.origins = op.call.upload(table.data(), op.original_input.count);
  }
  return map;
}

template <int kSides>
Tensor reframe_sides(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes,
                     int64_t out_pixels, bool transposed, const OptionalTensor& origins,
                     const Ints& origin, const Ints& step, int64_t mode,
                     const OptionalTensor& fill) {
  MappingCall op(kSides == 2 ? "reframe" : "reframe3d", x, sizes, out_sizes, out_pixels, transposed,
                 kSides);
  Call& call = op.call;
  call.check(mode >= 0 && mode < static_cast<int64_t>(Border::kCount), "unknown mode ", mode);
  call.check(origin.size() == (origins ? 0 : kSides), "expected one origin of ", kSides,
             " numbers, or one per image");
  call.check(step.size() == kSides && std::ranges::count(step, 0) == 0, "expected ", kSides,
             " steps other than 0");
  const auto border = static_cast<Border>(mode);
  const Ints given = origins ? op.per_image("origins", *origins, kSides) : origin;
  // Where no pixel shows twice or is skipped, the gradient is a copy too.
  const bool inverted =
      transposed && !fill && border == Border::kConstant &&
      std::ranges::all_of(step, [](int64_t own) { return own == 1 || own == -1; });
  const bool adds = transposed && !inverted;
  const FrameMap map = read_frame(op, border, given, step, {kSides - 2, kSides - 1}, inverted);
  AnyElement element = element_of(call, x);
  if (fill) {
    call.check(fill->is_cpu() && fill->numel() == 1 && fill->scalar_type() == x.scalar_type(),
               "fill must be one CPU element of the batch's dtype");
    std::memcpy(element.bytes, fill->const_data_ptr(), element.size);
  }
  Tensor output = op.allocate_output();
  const Reframe plane{.mapping = op.mapping,
                      .dtype = adds ? call.dtype() : Dtype{},
                      .element = element,
                      .map = map,
                      .transposed = adds};
  if (kSides == 2) {
    call.run(plane);
  } else {
    const FrameMap depth = read_frame(op, border, given, step, {0, 0}, inverted);
    call.run(Reframe3d{.plane = plane, .depth = depth, .slices = op.slices});
  }
  return output;
}

constexpr auto &reframe = reframe_sides<2>, &reframe3d = reframe_sides<3>;

// The transpose is pixel_unshuffle.
Tensor pixel_shuffle(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes,
                     int64_t out_pixels, bool transposed, int64_t factor) {
  MappingCall op(transposed ? "pixel_unshuffle" : "pixel_shuffle", x, sizes, out_sizes, out_pixels,
                 transposed);
  Call& call = op.call;
  call.check(factor >= 1 && factor <= 4096, "the factor must be 1 to 4096, got ", factor);
  const int64_t area = factor * factor;
  call.check(transposed || call.channels() % area == 0, call.channels(),
             " channels do not divide by the factor's square, ", area);
  const int64_t channels = transposed ? call.channels() * area : call.channels() / area;
  call.check(channels <= kMaxSide, "the result would have ", channels, " channels");
  for (int32_t index = 0; index < op.mapping.source.count; ++index) {
    const Image &coarse = op.original_input.host[index], &fine = op.original_output.host[index];
    const Image &in = op.mapping.source.host[index], &out = op.mapping.target.host[index];
    call.check(coarse.height * factor == fine.height && coarse.width * factor == fine.width,
               "a factor of ", factor, " does not turn image ", index, " of ", in.height, "x",
               in.width, " into ", out.height, "x", out.width);
  }
  Tensor output = call.allocate({out_pixels, channels});
  call.run(
      PixelShuffle{.coarse = op.original_input,
                   .fine = op.original_output,
                   .fine_channels = transposed ? call.channels() : static_cast<int32_t>(channels),
                   .factor = static_cast<int32_t>(factor),
                   .element_size = element_of(call, x).size,
                   .to_fine = !transposed,
                   .input = op.mapping.input,
                   .output = output.data_ptr()});
  return output;
}

}  // namespace

TR_OP(resize,
      TR_LINEAR_MAP "int mode, bool align_corners, float? scale_y, float? scale_x) -> Tensor")
TR_OP(reframe,
      TR_LINEAR_MAP "Tensor? origins, int[] origin, int[] step, int mode, Tensor? fill) -> Tensor")
TR_OP(resize3d, TR_LINEAR_MAP
      "int mode, bool align_corners, float? scale_z, float? scale_y, float? scale_x) -> Tensor")
TR_OP(reframe3d,
      TR_LINEAR_MAP "Tensor? origins, int[] origin, int[] step, int mode, Tensor? fill) -> Tensor")
TR_OP(pixel_shuffle, TR_LINEAR_MAP "int factor) -> Tensor")

}  // namespace torchragged
