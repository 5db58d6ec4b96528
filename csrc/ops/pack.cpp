#include "common/pack.h"

#include "ops/call.h"
#include "ops/memory_cache.h"

namespace torchragged {
namespace {

// Images are [C, H, W], or [H, W, C] with `channels_last`, or [H, W] for one channel. Where the
// sizes have three columns, D comes before H. The caller allocates, since it knows whether the
// batch belongs in pinned or in shared memory.
void pack_into(const Tensor& packed, const std::vector<Tensor>& images, const Tensor& sizes,
               bool channels_last) {
  check(packed.defined() && packed.is_cpu(), "pack_into: packs on the CPU only");
  Call call("pack_into", packed);
  call.check(packed.is_contiguous(), "the packed buffer must be contiguous");
  const size_t sides = sizes.defined() && sizes.dim() == 2 && sizes.size(1) == 3 ? 3 : 2;
  const Geometry geometry = call.geometry(sizes, packed.size(0), static_cast<int>(sides));
  call.check(std::ssize(images) == geometry.count, "got ", images.size(), " images for ",
             geometry.count, " sizes");
  const ScalarType type = packed.scalar_type();
  const int32_t channels = call.channels();
  std::vector<LooseImage> loose;
  loose.reserve(images.size());
  for (int32_t index = 0; index < geometry.count; ++index) {
    const Tensor& image = images[index];
    call.check(image.defined() && image.is_cpu() && image.scalar_type() == type, "image ", index,
               " differs from the packed buffer in device or dtype");
    const auto shape = image.sizes(), strides = image.strides();
    const bool has_channels = shape.size() == sides + 1;
    const size_t y = sides - (has_channels && !channels_last ? 1 : 2),
                 c = channels_last ? sides : 0;
    const Image& place = geometry.host[index];
    call.check((has_channels ? shape[c] == channels : shape.size() == sides && channels == 1) &&
                   shape[y] == place.height && shape[y + 1] == place.width &&
                   (sides == 2 || shape[y - 1] == place.depth()),
               "image ", index, " is not ", sides == 3 ? std::to_string(place.depth()) + "x" : "",
               place.height, "x", place.width, " with ", channels, " channels");
    loose.push_back({.data = image.const_data_ptr(),
                     .channel_stride = channels > 1 ? strides[c] : 1,
                     .slice_stride = sides == 3 ? strides[y - 1] : 0,
                     .row_stride = strides[y],
                     .column_stride = strides[y + 1]});
  }
  prefer_huge_pages(packed);
  call.run(PackImages{.geometry = geometry,
                      .channels = channels,
                      .element_bytes = static_cast<int32_t>(packed.element_size()),
                      .images = loose.data(),
                      .packed = packed.mutable_data_ptr()});
}

}  // namespace

TR_OP(pack_into, "(Tensor(a!) packed, Tensor[] images, Tensor sizes, bool channels_last) -> ()")

}  // namespace torchragged
