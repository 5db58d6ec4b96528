// Depthwise convolution with 3x3, 5x5 and 7x7 kernels, at stride 1 with any dilation or at
// stride 2.
//
// A thread takes 4 channels of a strip: 4 or 8 pixels of one row, a dilation apart, whose windows
// overlap in its registers. Strips are numbered down the columns of each image, so that the threads
// of a block find each other's rows in L1. A block keeps to one slab of at most 64 channels.
#include "cuda/conv/passes.h"

namespace torchragged::conv {
namespace {

constexpr int kStripBlocks = 2, kWaves = 3;  // Blocks on a multiprocessor at once, and in turn.
constexpr int kChannels = 4, kMaxLanes = 16;

// Strips whose windows fit the registers.
template <int kStride>
constexpr int kSlidingStrip = kStride == 1 ? 8 : 4;
template <class T, int kKernel, int kStride>
constexpr int kWeightGradStrip = sizeof(T) == 4 && kKernel > 3 ? 4 : kSlidingStrip<kStride>;

using Floats = Pack<float, kChannels>;

struct Strips {
  Geometry grid;
  int channels;
  int lanes, slabs;  // The threads across a slab, and the slabs across the channels.
  int block_strips;
  int lead;  // How far left of the image the first strip starts.
  Divider dilation;

  TR_DEVICE int lane() const { return threadIdx.x % lanes; }
  TR_DEVICE int slot() const { return threadIdx.x / lanes; }
  TR_HD int slots() const { return kBlockThreads / lanes; }
  TR_DEVICE int first_channel() const { return blockIdx.x % slabs * lanes * kChannels; }
  TR_DEVICE int split() const { return blockIdx.x / slabs; }
  TR_HD int splits() const { return (grid.pixels - 1) / block_strips + 1; }

  // Calls visit(image, y, x) for every `step`-th strip of the block, from its `first` one on.
  template <int kStrip, class Visit>
  TR_DEVICE void for_each(int first, int step, const Visit& visit) const {
    const int begin = split() * block_strips, end = begin + min(block_strips, grid.pixels - begin);
#pragma unroll 1
    for (int strip = begin + first, image = 0; strip < end; strip += step) {
      image = seek(grid, image, strip);
      const Image cells = grid.images[image];
      const unsigned within = strip - cells.offset, column = within / cells.height;
      const int skipped = dilation.quotient(column) * dilation.divisor * (kStrip - 1);
      visit(image, within - column * cells.height, column + skipped - lead);
    }
  }
};

// Calls visit(i, address, inside) for kCount pixels, `step` apart from (y, x) on.
template <int kCount, class T, class Visit>
TR_DEVICE void for_each_pixel(const T* data, uint32_t channels, const Image& image, int y, int x,
                              int step, const Visit& visit) {
  const uint32_t first = image.offset + y * image.width + x, pitch = channels * sizeof(T);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    visit(i, reinterpret_cast<uintptr_t>(data) + uint64_t{first + i * step} * pitch,
          static_cast<unsigned>(x + i * step) < static_cast<unsigned>(image.width));
  }
}

// Pixels outside the image are zeros.
template <class T, int kCount>
TR_DEVICE void load_row(Stored<T, kChannels> (&row)[kCount], const T* data, int channels,
                        const Image& image, int y, int x, int step, Site site = Site::current()) {
  for_each_pixel<kCount>(
      data, channels, image, y, x, step,
      [&](int i, uintptr_t address, bool inside) { row[i].load(address, inside, site); });
}

TR_DEVICE void multiply_add(Floats& sum, const Floats& a, const Floats& b) {
#pragma unroll
  for (int i = 0; i < kChannels; ++i) sum[i] += a[i] * b[i];
}

// As [tap][channel of the slab], with the taps reversed for the input gradient.
template <class T, int kKernel>
TR_DEVICE void stage_weights(const Pass& p, const Strips& strips) {
  const int width = strips.lanes * kChannels;
  for (int index = threadIdx.x; index < kKernel * kKernel * width; index += kBlockThreads) {
    const int channel = strips.first_channel() + index % width;
    const int tap = p.input_grad ? kKernel * kKernel - 1 - index / width : index / width;
    if (channel >= strips.channels) continue;
    const int64_t at = weight_index(p.layer, channel, 0, tap / kKernel, tap % kKernel);
    Shared<float>{}.store(index, static_cast<float>(static_cast<const T*>(p.weight)[at]));
  }
}

template <class T, int kStrip>
TR_DEVICE void write_strip(const Output& output, Floats (&sums)[kStrip], int channel,
                           const Image& image, int y, int x, int step) {
  if (output.residual != nullptr) {
    Stored<T, kChannels> residual[kStrip];
    load_row(residual, static_cast<const T*>(output.residual) + channel, output.channels, image, y,
             x, step);
#pragma unroll
    for (int j = 0; j < kStrip; ++j) sums[j] = sums[j] + residual[j].widen();
  }
  if (output.activation != Activation::kNone) {
#pragma unroll
    for (Floats& sum : sums) sum = activate_pack(sum, output.activation);
  }
  const auto store = [&](int j, uintptr_t address, bool inside) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): pixels outside have no pointer.
    if (inside) store_narrowed(reinterpret_cast<T*>(address), sums[j]);
  };
  for_each_pixel<kStrip>(static_cast<T*>(output.data) + channel, output.channels, image, y, x, step,
                         store);
}

// Pixel j and tap k of a strip meet at source pixel (j * kStride + k) / kSpread, if that is whole.
// The forward pass has a spread of 1. The input gradient has a stride of 1, reversed taps, and the
// layer's stride as its spread; its strips start where that division is whole.
template <class T, int kKernel, int kStride, int kSpread>
__global__ void __launch_bounds__(kBlockThreads, kStripBlocks)
    depthwise(const __grid_constant__ Pass p, const __grid_constant__ Strips strips) {
  constexpr int kStrip = kSlidingStrip<kStride>;
  constexpr int kWindow = ((kStrip - 1) * kStride + kKernel - 1) / kSpread + 1;
  stage_weights<T, kKernel>(p, strips);
  sync_block();
  const int lane = strips.lane(), channel = strips.first_channel() + lane * kChannels;
  if (channel >= strips.channels || strips.slot() >= strips.slots()) return;
  const Window& window = p.layer.window;
  const int step = kStride * kSpread == 1 ? strips.dilation.divisor : 1;
  const int above = p.input_grad ? window.y.span() - 1 - window.y.before : window.y.before;
  const int left = p.input_grad ? window.x.span() - 1 - window.x.before : window.x.before;
  const Floats bias = load_bias<T, kChannels>(p.output, channel);

  strips.for_each<kStrip>(strips.slot(), strips.slots(), [&](int image, int y, int x) {
    const Image from = p.from().images[image];
    Floats sums[kStrip];
#pragma unroll
    for (Floats& sum : sums) sum = bias;
    const int top = y * kStride - above;
#pragma unroll 1
    for (int tap_y = top & (kSpread - 1); tap_y < kKernel; tap_y += kSpread) {
      const int from_y = (top + tap_y * window.y.dilation) / kSpread;
      if (from_y < 0 || from_y >= from.height) continue;
      Stored<T, kChannels> row[kWindow];
      load_row(row, static_cast<const T*>(p.source) + channel, strips.channels, from, from_y,
               (x * kStride - left) / kSpread, step);
      Floats weights[kKernel];
#pragma unroll
      for (int k = 0; k < kKernel; ++k) {
        weights[k] = Shared<Floats>{}.load((tap_y * kKernel + k) * strips.lanes + lane);
      }
#pragma unroll
      for (int i = 0; i < kWindow; ++i) {
        const Floats pixel = row[i].widen();
#pragma unroll
        for (int j = 0; j < kStrip; ++j) {
          const int k = i * kSpread - j * kStride;
          if (k >= 0 && k < kKernel) multiply_add(sums[j], pixel, weights[k]);
        }
      }
    }
    write_strip<T>(p.output, sums, channel, p.to().images[image], y, x, step);
  });
}

// A thread sums one row of taps over every few strips; the block then adds up these streams.
template <class T, int kKernel, int kStride>
__global__ void __launch_bounds__(kBlockThreads, kStripBlocks)
    depthwise_weight_grad(const __grid_constant__ ConvWeightGrad p,
                          const __grid_constant__ Strips strips, float* partials) {
  constexpr int kStrip = kWeightGradStrip<T, kKernel, kStride>;
  constexpr int kWindow = (kStrip - 1) * kStride + kKernel;
  const Window& window = p.layer.window;
  const int channel = strips.first_channel() + strips.lane() * kChannels;
  const int tap_y = strips.slot() % kKernel, stream = strips.slot() / kKernel;
  const int streams = strips.slots() / kKernel, step = kStride == 1 ? strips.dilation.divisor : 1;
  Floats sums[kKernel] = {};
  if (channel < strips.channels && stream < streams) {
    strips.for_each<kStrip>(stream, streams, [&](int image, int y, int x) {
      const Image from = p.layer.source.images[image], to = p.layer.target.images[image];
      const int from_y = y * kStride - window.y.before + tap_y * window.y.dilation;
      if (from_y < 0 || from_y >= from.height) return;
      Stored<T, kChannels> grads[kStrip], row[kWindow];
      load_row(grads, static_cast<const T*>(p.output_grad) + channel, strips.channels, to, y, x,
               step);
      load_row(row, static_cast<const T*>(p.input) + channel, strips.channels, from, from_y,
               x * kStride - window.x.before, step);
#pragma unroll
      for (int j = 0; j < kStrip; ++j) {
        if (x + j * step >= to.width) break;  // Zero times an infinite input would not be zero.
#pragma unroll
        for (int k = 0; k < kKernel; ++k) {
          multiply_add(sums[k], grads[j].widen(), row[j * kStride + k].widen());
        }
      }
    });
  }
#pragma unroll
  for (int k = 0; k < kKernel; ++k)
    Shared<Floats>{}.store(k * kBlockThreads + threadIdx.x, sums[k]);
  sync_block();

  if (channel >= strips.channels || stream != 0) return;
  const int64_t filter = int64_t{strips.split()} * strips.channels + channel;
#pragma unroll 1
  for (int k = 0; k < kKernel; ++k) {
    Floats total{};
    for (int other = 0; other < streams; ++other) {
      total = total + Shared<Floats>{}.load(k * kBlockThreads + other * kKernel * strips.lanes +
                                            threadIdx.x);
    }
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      partials[((filter + i) * kKernel + tap_y) * kKernel + k] = total[i];
    }
  }
}

// Blocks take kWaves turns on the card, or fewer if a thread would get under one strip.
Strips make_strips(Context& context, const ConvLayer& layer, const Geometry& pixels, int length,
                   int lead) {
  const int dilation = layer.window.x.dilation, packs = layer.in_channels / kChannels;
  Strips strips{};
  strips.grid = make_cells(context, pixels, [&](int height, int width) {
    const int whole = (width + lead) / (length * dilation),
              rest = (width + lead) % (length * dilation);
    return std::pair(height, whole * dilation + std::min(rest, dilation));
  });
  strips.channels = layer.in_channels;
  strips.slabs = ceil_div(packs, kMaxLanes);
  // Slabs begin on a 32-byte sector.
  strips.lanes = strips.slabs == 1 ? packs : ceil_div(packs, 4 * strips.slabs) * 4;
  const int splits =
      std::max(kWaves * kStripBlocks * current_card(context).multiprocessors / strips.slabs, 1);
  strips.block_strips =
      ceil_div(ceil_div(strips.grid.pixels, splits), strips.slots()) * strips.slots();
  strips.lead = lead;
  strips.dilation = Divider(dilation);
  return strips;
}

// Calls run(T{}, kernel size, stride), the last two as constants, if the layer is one of ours.
template <class Run>
bool with_depthwise_shape(const ConvLayer& layer, const Run& run) {
  const WindowAxis &y = layer.window.y, &x = layer.window.x;
  constexpr int kMaxDilation = 1 << 16;
  const bool plain = y.dilation == 1 && x.dilation == 1;
  if (layer.volumes || layer.groups != layer.in_channels || layer.groups != layer.out_channels ||
      layer.groups % kChannels != 0 || y.kernel != x.kernel || y.stride != x.stride ||
      x.stride > (plain ? 2 : 1) || x.dilation > kMaxDilation) {
    return false;
  }
  bool served = false;
  dispatch(layer.dtype, [&]<class T>(T element) {
    const auto attempt = [&](auto kernel) {
      if (layer.window.x.kernel != kernel) return;
      layer.window.x.stride == 1 ? run(element, kernel, std::integral_constant<int, 1>{})
                                 : run(element, kernel, std::integral_constant<int, 2>{});
      served = true;
    };
    if constexpr (sizeof(T) <= 4) {
      attempt(std::integral_constant<int, 3>{});
      attempt(std::integral_constant<int, 5>{});
      attempt(std::integral_constant<int, 7>{});
    }
  });
  return served;
}

}  // namespace

bool try_depthwise(Context& context, const Pass& pass) {
  if (pass.output.pooled || !all_aligned(pass.source, pass.output.residual)) return false;
  return with_depthwise_shape(pass.layer, [&]<class T>(T, auto kernel, auto stride) {
    constexpr int kKernel = decltype(kernel)::value, kStride = decltype(stride)::value;
    const int lead = pass.input_grad ? pass.layer.window.x.before & (kStride - 1) : 0;
    const int length = pass.input_grad ? kSlidingStrip<1> : kSlidingStrip<kStride>;
    const Strips strips = make_strips(context, pass.layer, pass.to(), length, lead);
    const LaunchShape shape{{int64_t{strips.splits()} * strips.slabs},
                            kBlockThreads,
                            kKernel * kKernel * strips.lanes * int{sizeof(Floats)}};
    pass.input_grad ? launch<depthwise<T, kKernel, 1, kStride>>(context, shape, pass, strips)
                    : launch<depthwise<T, kKernel, kStride, 1>>(context, shape, pass, strips);
  });
}

bool try_depthwise(Context& context, const ConvWeightGrad& p) {
  if (!all_aligned(p.input, p.output_grad)) return false;
  return with_depthwise_shape(p.layer, [&]<class T>(T, auto kernel, auto stride) {
    constexpr int kKernel = decltype(kernel)::value, kStride = decltype(stride)::value;
    const Strips strips =
        make_strips(context, p.layer, p.layer.target, kWeightGradStrip<T, kKernel, kStride>, 0);
    float* partials =
        context.scratch<float>(int64_t{strips.splits()} * strips.channels * kKernel * kKernel);
    const LaunchShape shape{{int64_t{strips.splits()} * strips.slabs},
                            kBlockThreads,
                            kKernel * kBlockThreads * int{sizeof(Floats)}};
    launch<depthwise_weight_grad<T, kKernel, kStride>>(context, shape, p, strips, partials);
    merge_weight_grad(context, p, partials, strips.splits(), 1);
  });
}

}  // namespace torchragged::conv
