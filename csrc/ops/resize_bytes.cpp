#include "common/resize_bytes.h"

#include "ops/mapping.h"

namespace torchragged {
namespace {

Tensor resize_bytes(const Tensor& x, const Tensor& sizes, const Tensor& out_sizes,
                    int64_t out_pixels, int64_t radius, bool antialias, bool align_corners,
                    std::optional<double> scale_y, std::optional<double> scale_x) {
  check(x.defined() && x.is_cpu() && x.scalar_type() == ScalarType::Byte,
        "resize: filters uint8 on the CPU only, as torch does. Use torchragged.nn.Resize, or "
        "convert the batch first, as with .float()");
  MappingCall op("resize", x, sizes, out_sizes, out_pixels, false);
  op.call.check(radius >= 1 && radius <= 2 + antialias, "unknown filter");
  const auto step = [&](std::optional<double> scale) {
    if (!scale || *scale <= 0) return 0.0;  // As in PyTorch.
    op.call.check(*scale >= 1.0 / (2 * kMaxSide) && *scale <= 2.0 * kMaxSide, "a scale of ", *scale,
                  " is out of range");
    return 1 / *scale;
  };
  Tensor output = op.allocate_output();
  op.call.run(ResizeBytes{.mapping = op.mapping,
                          .radius = static_cast<int32_t>(radius),
                          .antialias = antialias,
                          .align_corners = align_corners,
                          .steps = {step(scale_y), step(scale_x)}});
  return output;
}

}  // namespace

TR_OP(resize_bytes,
      "(Tensor x, Tensor sizes, Tensor out_sizes, SymInt out_pixels, int radius, bool antialias, "
      "bool align_corners, float? scale_y, float? scale_x) -> Tensor")

}  // namespace torchragged
