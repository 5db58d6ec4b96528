#include "common/resample.h"

#include <algorithm>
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

Tensor resize(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes, int64_t out_pixels,
              bool transposed, int64_t mode, bool align_corners, std::optional<double> scale_y,
              std::optional<double> scale_x) {
  MappingCall op("resize", x, sizes, out_sizes, out_pixels, transposed);
  Call& call = op.call;
  call.check(mode >= 0 && mode < static_cast<int64_t>(Interpolation::kCount), "unknown mode ",
             mode);
  const auto step = [&](std::optional<double> scale) {
    if (!scale || *scale <= 0) return 0.0;  // As in PyTorch.
    call.check(*scale >= 1.0 / (2 * kMaxSide) && *scale <= 2.0 * kMaxSide, "a scale of ", *scale,
               " is out of range");
    return 1 / *scale;
  };
  const auto interpolation = static_cast<Interpolation>(mode);
  const bool copies = interpolation < Interpolation::kBilinear && !transposed;
  Tensor output = op.allocate_output();
  call.run(Resize{.mapping = op.mapping,
                  .dtype = copies ? Dtype{} : call.dtype(),
                  .element = element_of(call, x),
                  .mode = interpolation,
                  .align_corners = align_corners,
                  .transposed = transposed,
                  .steps = {step(scale_y), step(scale_x)}});
  return output;
}

// Checks one image's frame, and returns its origin.
Origin place_frame(const Call& call, const FrameMap& map, const int64_t* origin, int32_t index,
                   const Image& in, const Image& out) {
  Origin placed{};
  for (const int dimension : {0, 1}) {
    const int64_t length = dimension == 0 ? in.height : in.width;
    const int64_t shown = dimension == 0 ? out.height : out.width, step = map.steps[dimension];
    const auto require = [&](bool condition, const char* problem) {
      call.check(condition, "image ", index, " is ", in.height, "x", in.width, "; ", problem);
    };
    // A roll may go round any number of times, unlike padding.
    const bool rolls = map.border == Border::kCircular && shown == length && step == 1;
    const int64_t first = rolls ? origin[dimension] % length : origin[dimension];
    constexpr int64_t kFar = FrameAxis::kMaxPosition;
    require(first >= -kFar && first <= kFar, "its frame starts too far away");
    const int64_t last = first + (shown - 1) * step;
    require(last >= -kFar && last <= kFar, "its frame ends too far away");
    const int64_t beyond = std::max(-std::min(first, last), std::max(first, last) - (length - 1));
    require(map.border != Border::kReflect || beyond < length,
            "reflection padding must be less than the side that it pads");
    require(map.border != Border::kCircular || beyond <= length,
            "circular padding must not wrap around more than once");
    placed.at[dimension] = static_cast<int32_t>(first);
  }
  return placed;
}

Tensor reframe(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes, int64_t out_pixels,
               bool transposed, const OptionalTensor& origins, const Ints& origin, const Ints& step,
               int64_t mode, const OptionalTensor& fill) {
  MappingCall op("reframe", x, sizes, out_sizes, out_pixels, transposed);
  Call& call = op.call;
  call.check(mode >= 0 && mode < static_cast<int64_t>(Border::kCount), "unknown mode ", mode);
  call.check(origin.size() == (origins ? 0 : 2),
             "expected one origin of 2 numbers, or one per image");
  call.check(step.size() == 2 && step[0] != 0 && step[1] != 0, "expected 2 steps other than 0");
  FrameMap map{};
  map.border = static_cast<Border>(mode);
  for (const int dimension : {0, 1}) {
    // A longer step can only be right for a single output, where it has no effect.
    constexpr int64_t kLongest = 2 * FrameAxis::kMaxPosition + 1;
    map.steps[dimension] = static_cast<int32_t>(std::clamp(step[dimension], -kLongest, kLongest));
  }
  const Ints given = origins ? op.per_image("origins", *origins, 2) : origin;
  std::vector<Origin> table(op.original_input.count);
  for (int32_t index = 0; index < op.original_input.count; ++index) {
    table[index] = place_frame(call, map, &given[origins ? 2 * index : 0], index,
                               op.original_input.host[index], op.original_output.host[index]);
  }
  map.origin = table[0];
  if (std::ranges::any_of(table, [&](const Origin& own) { return own != map.origin; })) {
    map.origins = call.upload(table.data(), op.original_input.count);
  }
  AnyElement element = element_of(call, x);
  if (fill) {
    call.check(fill->is_cpu() && fill->numel() == 1 && fill->scalar_type() == x.scalar_type(),
               "fill must be one CPU element of the batch's dtype");
    std::memcpy(element.bytes, fill->const_data_ptr(), element.size);
  }
  Tensor output = op.allocate_output();
  call.run(Reframe{.mapping = op.mapping,
                   .dtype = transposed ? call.dtype() : Dtype{},
                   .element = element,
                   .map = map,
                   .transposed = transposed});
  return output;
}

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
TR_OP(pixel_shuffle, TR_LINEAR_MAP "int factor) -> Tensor")

}  // namespace torchragged
