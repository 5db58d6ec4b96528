#include "common/standardize.h"

#include "ops/call.h"

namespace torchragged {
namespace {

Tensor standardize(const Tensor& x, const std::vector<double>& center,
                   const std::vector<double>& scale, ScalarType type) {
  Call call("standardize", x);
  const int32_t channels = call.channels();
  call.check(std::ssize(center) == channels && std::ssize(scale) == channels, "got ", center.size(),
             " centers and ", scale.size(), " scales for ", channels, " channels");
  call.check(x.size(0) >= 1 && x.size(0) <= kMaxPixels, "expected 1 to ", kMaxPixels, " pixels");
  const bool from_bytes = x.scalar_type() == ScalarType::Byte;
  call.check(from_bytes || x.scalar_type() == type, "x must be uint8 or of the output's dtype");
  const Dtype dtype = call.dtype(type);
  Tensor output = call.allocate({x.size(0), channels}, type);
  call.run(Standardize{.elements = x.numel(),
                       .channels = channels,
                       .dtype = dtype,
                       .from_bytes = from_bytes,
                       .x = call.read_main_operand(),
                       .center = center.data(),
                       .scale = scale.data(),
                       .output = output.mutable_data_ptr()});
  return output;
}

}  // namespace

TR_OP(standardize, "(Tensor x, float[] center, float[] scale, ScalarType dtype) -> Tensor")

}  // namespace torchragged
