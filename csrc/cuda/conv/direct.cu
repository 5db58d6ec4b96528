// Plain loops, for the rare layers that are no matrix product and that depthwise.cu does not take,
// and for kernels too large to gather. Neighbouring threads take neighbouring channels.
#include "cuda/conv/passes.h"

namespace torchragged::conv {
namespace {

// Where a tap of position `to` reads along one axis, or -1.
TR_DEVICE int source_of(const WindowAxis& axis, bool input_grad, int to, int tap, int size) {
  int from = to * (input_grad ? 1 : axis.stride);
  from += (input_grad ? -1 : 1) * (tap * axis.dilation - axis.before);
  if (input_grad && axis.stride > 1) from = from % axis.stride == 0 ? from / axis.stride : -1;
  return from < size ? max(from, -1) : -1;
}

struct Place {
  int z, y, x;
};

// Volumes have instances of their own, since z costs two divisions for each pixel.
template <bool kVolume>
TR_DEVICE Place place_of(const Image& image, int row) {
  const int line = (row - image.offset) / image.width, z = kVolume ? line / image.height : 0;
  return {z, line - z * image.height, (row - image.offset) % image.width};
}

template <class T, bool kVolume>
TR_DEVICE Accumulator<T> convolve_element(const Pass& p, int image, int row, int channel) {
  using A = Accumulator<T>;
  const ConvLayer& layer = p.layer;
  const Image from = p.from().images[image];
  const Place to = place_of<kVolume>(p.to().images[image], row);
  const int depth = p.source_channels() / layer.groups;
  const int first = channel / p.output.group_channels * depth;
  const int out = p.input_grad ? first : channel;
  const int in = p.input_grad ? channel % p.output.group_channels : 0;
  const int64_t stride = p.input_grad ? layer.stride_out : layer.stride_in;
  A sum = 0;
  const int height = layer.window.y.kernel, slices = from.depth();
  const int lines = kVolume ? layer.window.z.kernel * height : height;
  for (int line = 0, z = 0, y = 0; line < lines; ++line, ++y) {
    if (kVolume && y == height) y = 0, ++z;
    const int from_z = kVolume ? source_of(layer.window.z, p.input_grad, to.z, z, slices) : 0;
    const int from_y = source_of(layer.window.y, p.input_grad, to.y, y, from.height);
    for (int x = 0; min(from_z, from_y) >= 0 && x < layer.window.x.kernel; ++x) {
      const int from_x = source_of(layer.window.x, p.input_grad, to.x, x, from.width);
      if (from_x < 0) continue;
      const int64_t pixel = from.offset + (from_z * from.height + from_y) * from.width + from_x;
      const T* source = static_cast<const T*>(p.source) + pixel * p.source_channels() + first;
      const T* weight =
          static_cast<const T*>(p.weight) + weight_index(layer, out, in, y, x) + z * layer.stride_z;
#pragma unroll 1
      for (int k = 0; k < depth; ++k) {
        sum += A(load_global(source + k)) * A(load_global(weight + k * stride));
      }
    }
  }
  return sum;
}

// Left to itself, the compiler spills to fit a fifth block of volumes.
template <class T, bool kVolume>
__global__ void __launch_bounds__(kBlockThreads, kVolume ? 4 : 0)
    direct(const __grid_constant__ Pass p, int run) {
  using A = Accumulator<T>;
  const Output& output = p.output;
  const int64_t thread = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  const int64_t first = thread / output.channels * run;
  if (first >= p.to().pixels) return;
  const int channel = thread % output.channels;
  const int end = min(first + run, int64_t{p.to().pixels});
  const A bias = load_bias<T, 1>(output, channel)[0];
  RunTotal<A> total(output, output.pooled ? first / run : 0, channel);
  for (int row = first, image = 0; row < end; ++row) {
    image = seek(p.to(), image, row);
    const int64_t index = int64_t{row} * output.channels + channel;
    const A value =
        finish_element<T>(output.residual, output.activation,
                          convolve_element<T, kVolume>(p, image, row, channel) + bias, index);
    if (output.pooled) {
      total.add(image, value);
    } else {
      store_global(static_cast<T*>(output.data) + index, T(value));
    }
  }
  total.flush();
}

// A thread sums one weight's gradient over one split of the pixels.
template <class T, bool kVolume>
__global__ void __launch_bounds__(kBlockThreads)
    direct_weight_grad(const __grid_constant__ ConvWeightGrad p, Accumulator<T>* partials,
                       int split_pixels) {
  using A = Accumulator<T>;
  const ConvLayer& layer = p.layer;
  const int inputs = layer.in_channels / layer.groups, depth = tap_count(layer) * inputs;
  const int64_t thread = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (thread / layer.out_channels >= depth) return;
  const int out = thread % layer.out_channels, within = thread / layer.out_channels;
  const int tap = within / inputs, width = layer.window.x.kernel;
  const int tap_z = kVolume ? tap / width / layer.window.y.kernel : 0;
  const int tap_y = tap / width - tap_z * layer.window.y.kernel;
  const int in = out / (layer.out_channels / layer.groups) * inputs + within % inputs;
  const int first = blockIdx.y * split_pixels;
  const int end = first + min(split_pixels, layer.target.pixels - first);
  A sum = 0;
  for (int row = first, image = 0; row < end; ++row) {
    image = seek(layer.target, image, row);
    const Image from = layer.source.images[image];
    const Place to = place_of<kVolume>(layer.target.images[image], row);
    const int z = kVolume ? source_of(layer.window.z, false, to.z, tap_z, from.depth()) : 0;
    const int y = source_of(layer.window.y, false, to.y, tap_y, from.height);
    const int x = source_of(layer.window.x, false, to.x, tap % width, from.width);
    if (z < 0 || y < 0 || x < 0) continue;
    const int64_t pixel = from.offset + (z * from.height + y) * from.width + x;
    sum += A(load_global(static_cast<const T*>(p.input) + pixel * layer.in_channels + in)) *
           A(load_global(static_cast<const T*>(p.output_grad) + int64_t{row} * layer.out_channels +
                         out));
  }
  store_global(partials + (int64_t{blockIdx.y} * layer.out_channels + out) * depth + within, sum);
}

// Calls body.operator()<T, kVolume>().
template <class Body>
void dispatch_direct(const ConvLayer& layer, const Body& body) {
  dispatch(layer.dtype, [&]<class T>(T) {
    layer.volumes ? body.template operator()<T, true>() : body.template operator()<T, false>();
  });
}

}  // namespace

void run_direct(Context& context, const Pass& pass) {
  const int run = pass.output.pooled ? 32 : 4;
  Pass p = pass;
  p.output = begin_output(context, pass, run);
  const int64_t threads = int64_t{ceil_div(pass.to().pixels, run)} * p.output.channels;
  dispatch_direct(pass.layer, [&]<class T, bool kVolume>() {
    launch<direct<T, kVolume>>(
        context, {{ceil_div<int64_t>(threads, kBlockThreads)}, kBlockThreads}, p, run);
  });
  end_output(context, pass, p.output, run);
}

void run_direct(Context& context, const ConvWeightGrad& p) {
  const int inputs = p.layer.in_channels / p.layer.groups, pixels = p.layer.target.pixels;
  const int64_t count = int64_t{p.layer.out_channels} * tap_count(p.layer) * inputs;
  const int64_t blocks = ceil_div<int64_t>(count, kBlockThreads);
  const int64_t wanted =
      ceil_div<int64_t>(int64_t{8} * current_card(context).multiprocessors, blocks);
  const int split_pixels = std::max<int>(ceil_div<int64_t>(pixels, wanted), 64);
  const int splits = (pixels - 1) / split_pixels + 1;
  dispatch_direct(p.layer, [&]<class T, bool kVolume>() {
    auto* partials = context.scratch<Accumulator<T>>(splits * count);
    launch<direct_weight_grad<T, kVolume>>(context, {{blocks, splits}, kBlockThreads}, p, partials,
                                           split_pixels);
    merge_weight_grad(context, p, partials, splits, inputs);
  });
}

}  // namespace torchragged::conv
