// Adds up partial sums in a fixed order: the splits of a weight gradient, and the runs of a pool.
#include "cuda/conv/passes.h"

namespace torchragged::conv {
namespace {

// A block takes kBlockThreads / ways neighbouring totals, at least a sector of them, and `ways`
// threads share each one's terms.
int choose_ways(int64_t terms) {
  int ways = 1;
  while (ways < 16 && terms > int64_t{8} * ways) ways *= 2;
  return ways;
}

// The sum of terms[first + i * stride] for i below `count`, in the first kBlockThreads / ways
// threads.
template <class A>
TR_DEVICE A sum_terms(const A* terms, int64_t first, int64_t stride, int count, int ways) {
  const int lanes = kBlockThreads / ways;
  A total = 0;
#pragma unroll 8
  for (int i = threadIdx.x / lanes; i < count; i += ways) {
    total += load_global(terms + first + i * stride);
  }
  if (ways == 1) return total;
  const Shared<A> shares;
  shares.store(threadIdx.x, total);
  sync_block();
  if (static_cast<int>(threadIdx.x) < lanes) {
    for (int way = 1; way < ways; ++way) total += shares.load(way * lanes + threadIdx.x);
  }
  return total;
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    merge_splits(const __grid_constant__ ConvWeightGrad p, const Accumulator<T>* partials,
                 int splits, Divider inputs, Divider width, int ways) {
  const ConvLayer& layer = p.layer;
  const unsigned lanes = kBlockThreads / ways;
  const int depth = tap_count(layer) * inputs.divisor;
  const int64_t count = int64_t{layer.out_channels} * depth;
  const int64_t index = int64_t{blockIdx.x} * lanes + (threadIdx.x & (lanes - 1));
  const auto total = sum_terms(partials, index, count, index < count ? splits : 0, ways);
  if (threadIdx.x >= lanes || index >= count) return;
  const int out = index / depth, within = index - int64_t{out} * depth;
  const int tap = inputs.quotient(within), in = within - tap * inputs.divisor;
  const int y = width.quotient(tap), x = tap - y * width.divisor;
  if (in * layer.groups >= layer.in_channels) return;
  store_global(static_cast<T*>(p.weight_grad) + line_weight_index(layer, out, in, y, x), T(total));
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    average_runs(T* means, const Accumulator<T>* totals, const Image* images, int channels, int run,
                 int ways) {
  const int lanes = kBlockThreads / ways, blocks_per_image = ceil_div(channels, lanes);
  const int64_t index = blockIdx.x / blocks_per_image;
  const int channel = blockIdx.x % blocks_per_image * lanes + threadIdx.x % lanes;
  const Image image = images[index];
  const int first = image.offset / run, count = (image.offset + image.pixels - 1) / run - first + 1;
  const auto total = sum_terms(totals, (first + index) * channels + channel, channels,
                               channel < channels ? count : 0, ways);
  if (static_cast<int>(threadIdx.x) < lanes && channel < channels) {
    store_global(means + index * channels + channel, T(total / image.pixels));
  }
}

}  // namespace

Output begin_output(Context& context, const Pass& pass, int run) {
  Output output = pass.output;
  if (!output.pooled) return output;
  const int64_t rows = int64_t{ceil_div(pass.to().pixels, run)} + pass.to().count;
  dispatch(pass.layer.dtype, [&]<class T>(T) {
    output.data = context.scratch<Accumulator<T>>(rows * output.channels);
  });
  return output;
}

void end_output(Context& context, const Pass& pass, const Output& written, int run) {
  if (!written.pooled) return;
  const Geometry& geometry = pass.to();
  const int ways = choose_ways(geometry.pixels / geometry.count / run);
  const int64_t blocks = int64_t{geometry.count} * ceil_div(written.channels, kBlockThreads / ways);
  dispatch(pass.layer.dtype, [&]<class T>(T) {
    using A = Accumulator<T>;
    launch<average_runs<T>>(context, {{blocks}, kBlockThreads, kBlockThreads * sizeof(A)},
                            static_cast<T*>(pass.output.data), static_cast<const A*>(written.data),
                            geometry.images, written.channels, run, ways);
  });
}

void merge_weight_grad(Context& context, const ConvWeightGrad& p, const void* partials, int splits,
                       int inputs) {
  const int64_t count = int64_t{p.layer.out_channels} * tap_count(p.layer) * inputs;
  const int ways = choose_ways(splits);
  dispatch(p.layer.dtype, [&]<class T>(T) {
    using A = Accumulator<T>;
    launch<merge_splits<T>>(context,
                            {{ceil_div<int64_t>(count, kBlockThreads / ways)},
                             kBlockThreads,
                             kBlockThreads * sizeof(A)},
                            p, static_cast<const A*>(partials), splits, Divider(inputs),
                            Divider(p.layer.window.x.kernel), ways);
  });
}

}  // namespace torchragged::conv
