#include "ops/conv_layer.h"

#include "ops/window.h"

namespace torchragged {
namespace {

std::string describe(const Image& image, bool volume) {
  return (volume ? std::to_string(image.depth()) + "x" : "") + std::to_string(image.height) + "x" +
         std::to_string(image.width);
}

}  // namespace

ConvLayer make_layer(const Call& call, int sides, const Geometry& source, const Geometry& target,
                     const Ints& fields, int64_t in_channels, int64_t out_channels, int64_t groups,
                     bool allow_tf32) {
  const Window window = call.window(fields, sides);
  const bool volumes = sides == 3;
  call.check(groups >= 1 && in_channels >= 1 && out_channels >= 1 && in_channels % groups == 0 &&
                 out_channels % groups == 0,
             in_channels, " input and ", out_channels, " output channels do not split into ",
             groups, " groups");
  const int64_t area = int64_t{window.y.kernel} * window.x.kernel;
  call.check(std::max(in_channels, out_channels) <= kMaxFilterElements / area / window.z.kernel,
             "kernel area times channels is past the limit of ", kMaxFilterElements);
  call.check(source.count == target.count, "there are ", source.count, " input sizes but ",
             target.count, " output sizes");
  for (int32_t index = 0; index < source.count; ++index) {
    const Image &in = source.host[index], &out = target.host[index];
    if (output_size(window.y, in.height) != out.height ||
        output_size(window.x, in.width) != out.width ||
        (volumes && output_size(window.z, in.depth()) != out.depth())) {
      call.check(false, "this window does not turn image ", index, " of ", describe(in, volumes),
                 " into ", describe(out, volumes));
    }
  }
  ConvLayer layer{};
  layer.source = source;
  layer.target = target;
  layer.window = window;
  layer.in_channels = static_cast<int32_t>(in_channels);
  layer.out_channels = static_cast<int32_t>(out_channels);
  layer.groups = static_cast<int32_t>(groups);
  layer.dtype = call.dtype();
  layer.allow_tf32 = allow_tf32 && !call.option("exact");
  layer.volumes = volumes;
  return layer;
}

Ints weight_shape(const ConvLayer& layer) {
  const Window& window = layer.window;
  const int64_t outputs = layer.out_channels, inputs = layer.in_channels / layer.groups;
  if (!layer.volumes) return {outputs, inputs, window.y.kernel, window.x.kernel};
  return {outputs, inputs, window.z.kernel, window.y.kernel, window.x.kernel};
}

void attach_weight(const Call& call, ConvLayer& layer, const Tensor& weight) {
  call.expect("weight", weight, weight_shape(layer));
  layer.stride_out = weight.stride(0);
  layer.stride_in = weight.stride(1);
  layer.stride_z = layer.volumes ? weight.stride(2) : 0;
  layer.stride_y = weight.stride(weight.dim() - 2);
  layer.stride_x = weight.stride(weight.dim() - 1);
}

void check_weight_rank(const Call& call, const Tensor& weight, int sides) {
  call.check(weight.defined() && weight.dim() == 2 + sides, "weight must have ", 2 + sides,
             " dimensions");
}

}  // namespace torchragged
