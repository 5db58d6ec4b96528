// Brings operands into the form that asynchronous copies can move.
#include <numeric>
#include <span>

#include "cuda/conv/passes.h"

namespace torchragged::conv {
namespace {

// A thread writes 8 bytes, of which every padded count of channels is a multiple. Elements are
// moved as words of their size.
template <class Word>
constexpr int kWords = 8 / sizeof(Word);

template <class Word>
TR_DEVICE void copy_padded(Word* to, const Word* from, int64_t first, int64_t stride, int count) {
  Pack<Word, kWords<Word>> pack{};
#pragma unroll
  for (int i = 0; i < kWords<Word>; ++i) {
    if (i < count) pack[i] = load_global(from + first + i * stride);
  }
  store_pack(to, pack);
}

// From [rows][channels] to [rows][packs].
template <class Word>
__global__ void __launch_bounds__(kBlockThreads)
    pad_pixels(Word* to, const Word* from, int64_t rows, int channels, int packs) {
  const int64_t index = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x, row = index / packs;
  if (row >= rows) return;
  const int channel = static_cast<int>(index - row * packs) * kWords<Word>;
  copy_padded(to + index * kWords<Word>, from, row * channels + channel, 1, channels - channel);
}

template <class Word>
__global__ void __launch_bounds__(kBlockThreads)
    repack_filters(Word* to, const Word* from, const __grid_constant__ ConvLayer layer,
                   Filters filters) {
  const int64_t index = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) * kWords<Word>;
  const int64_t filter = index / filters.depth;
  const int group = filter / filters.outputs, out = filter % filters.outputs;
  if (group >= layer.groups) return;
  const int within = index - filter * filters.depth, width = layer.window.x.kernel;
  const int tap = within / filters.inputs, in = within % filters.inputs;
  const int outputs = layer.out_channels / layer.groups;
  copy_padded(to + index, from,
              line_weight_index(layer, group * outputs + out, in, tap / width, tap % width),
              layer.stride_in, out < outputs ? layer.in_channels / layer.groups - in : 0);
}

// Calls body(Word{}) for the unsigned type of an element's size.
template <class Body>
void dispatch_word(Dtype dtype, const Body& body) {
  dispatch(dtype, [&]<class T>(T) {
    body(std::conditional_t<sizeof(T) == 2, uint16_t,
                            std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>{});
  });
}

int element_bytes(Dtype dtype) {
  int bytes = 0;
  dispatch(dtype, [&](auto element) { bytes = sizeof(element); });
  return bytes;
}

bool is_aligned(const void* data, Dtype dtype, int unit) {
  return reinterpret_cast<uintptr_t>(data) % (size_t{1} * unit * element_bytes(dtype)) == 0;
}

// The stride of an axis of size 1 means nothing.
bool is_channels_last(const ConvLayer& layer) {
  const int64_t inputs = layer.in_channels / layer.groups, width = layer.window.x.kernel;
  return (inputs == 1 || layer.stride_in == 1) && (width == 1 || layer.stride_x == inputs) &&
         (layer.window.y.kernel == 1 || layer.stride_y == width * inputs) &&
         (layer.window.z.kernel == 1 || layer.stride_z == layer.window.y.kernel * width * inputs) &&
         (layer.out_channels == 1 || layer.stride_out == tap_count(layer) * inputs);
}

bool lies_in_units(const Pass& pass, int unit) {
  const ConvLayer& layer = pass.layer;
  return is_channels_last(layer) && layer.in_channels / layer.groups % unit == 0 &&
         pass.source_channels() / layer.groups % unit == 0 &&
         is_aligned(pass.weight, layer.dtype, unit);
}

// A phase that is past the longest side has no pixels.
Axis make_axis(const WindowAxis& window, bool input_grad, int longest_side) {
  if (!input_grad) return {window, window.stride, 1, 1, Divider(window.dilation)};
  const int common = std::gcd(window.stride, window.dilation);
  return {window, 1, std::min(window.stride, longest_side), window.stride / common,
          Divider(window.dilation / common)};
}

}  // namespace

Pixels align_pixels(Context& context, const ConvLayer& layer, const void* data, int pixels,
                    int channels, int unit) {
  const int given = channels / layer.groups, padded = ceil_div(given, unit) * unit;
  if (padded != given || !is_aligned(data, layer.dtype, unit)) {
    dispatch_word(layer.dtype, [&]<class Word>(Word) {
      const int64_t rows = int64_t{pixels} * layer.groups;
      const int packs = padded / kWords<Word>;
      Word* copy = context.scratch<Word>(rows * padded);
      launch<pad_pixels<Word>>(context,
                               {{ceil_div<int64_t>(rows * packs, kBlockThreads)}, kBlockThreads},
                               copy, static_cast<const Word*>(data), rows, given, packs);
      data = copy;
    });
  }
  return {reinterpret_cast<uintptr_t>(data), padded};
}

bool reads_by_element(const Context& context, const Pass& pass, int unit) {
  return is_channels_last(pass.layer) && !lies_in_units(pass, unit) &&
         context.option("cuda_copy_weights") == 0;
}

Filters align_filters(Context& context, const Pass& pass, int unit) {
  const ConvLayer& layer = pass.layer;
  const int outputs = layer.out_channels / layer.groups;
  Filters filters{.data = reinterpret_cast<uintptr_t>(pass.weight),
                  .outputs = pass.input_grad ? ceil_div(outputs, unit) * unit : outputs,
                  .inputs = ceil_div(layer.in_channels / layer.groups, unit) * unit,
                  .depth = 0};
  filters.depth = tap_count(layer) * filters.inputs;
  if (lies_in_units(pass, unit)) return filters;
  dispatch_word(layer.dtype, [&]<class Word>(Word) {
    const int64_t count = int64_t{layer.groups} * filters.outputs * filters.depth;
    Word* copy = context.scratch<Word>(count);
    launch<repack_filters<Word>>(
        context, {{ceil_div<int64_t>(count / kWords<Word>, kBlockThreads)}, kBlockThreads}, copy,
        static_cast<const Word*>(pass.weight), layer, filters);
    filters.data = reinterpret_cast<uintptr_t>(copy);
  });
  return filters;
}

Gather make_gather(Context& context, const ConvLayer& layer, bool input_grad, const void* source,
                   int unit) {
  const Window& window = layer.window;
  Gather gather{};
  gather.source = input_grad ? layer.target : layer.source;
  gather.cells = input_grad ? layer.source : layer.target;
  gather.destination = gather.cells.images;
  int deepest = 1, tallest = 1, widest = 1;
  if (input_grad && std::max({window.z.stride, window.y.stride, window.x.stride}) > 1) {
    for (const Image& image : std::span(layer.source.host, layer.source.count)) {
      deepest = std::max(deepest, image.depth());
      tallest = std::max(tallest, image.height);
      widest = std::max(widest, image.width);
    }
    const auto resize = [&](int height, int width) {
      return std::pair(ceil_div(height, window.y.stride), ceil_div(width, window.x.stride));
    };
    gather.cells = make_cells(context, layer.source, resize, window.z.stride);
  }
  gather.z = make_axis(window.z, input_grad, deepest);
  gather.y = make_axis(window.y, input_grad, tallest);
  gather.x = make_axis(window.x, input_grad, widest);
  check(int64_t{gather.y.phases} * gather.x.phases <= kMaxGridX / gather.z.phases,
        "torchragged: a stride of ", window.y.stride, "x", window.x.stride,
        " is too large for the CUDA kernels");
  const Pixels pixels = align_pixels(context, layer, source, gather.source.pixels,
                                     input_grad ? layer.out_channels : layer.in_channels, unit);
  gather.pitch = pixels.channels * layer.groups * element_bytes(layer.dtype);
  gather.data = pixels.data - uint64_t{kPixelBias} * gather.pitch;
  gather.channels = Divider(pixels.channels);
  return gather;
}

}  // namespace torchragged::conv
