// Passes that write at most 8 channels: a stem's input gradient, or a network's last layer.
//
// One mma.sync is as wide as the whole output, so a source pixel is used once and staging it in
// shared memory would gain nothing. Warps load fragments straight from L1, where overlapping
// windows meet, and the block keeps all the weights in shared memory.
#include "cuda/conv/math.cuh"
#include "cuda/conv/passes.h"

namespace torchragged::conv {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize, kResident = 3;
constexpr int kMaxOutputs = 8;
constexpr int kChunkBytes = 64;  // Four lanes load 16 bytes each of a pixel.

struct FewOutputs {
  Pass pass;
  Gather gather;
  int chunks;
  int64_t jobs, block_jobs;  // A job is 32 cells of one phase.
};

// As [tap][chunk][output][element], with zeros past the last source channel.
template <class T>
TR_DEVICE void stage_weights(const FewOutputs& p) {
  constexpr unsigned kChunk = kChunkBytes / sizeof(T);
  const ConvLayer& layer = p.pass.layer;
  const unsigned outputs = p.pass.output.channels, width = layer.window.x.kernel;
  const unsigned count = tap_count(layer) * p.chunks * outputs * kChunk;
  for (unsigned index = threadIdx.x; index < count; index += kThreads) {
    const int output = index / kChunk % outputs, chunk = index / kChunk / outputs;
    const int tap = chunk / p.chunks, channel = chunk % p.chunks * kChunk + index % kChunk;
    const int out = p.pass.input_grad ? channel : output, in = p.pass.input_grad ? output : channel;
    const T* weight = static_cast<const T*>(p.pass.weight);
    Shared<T>{}.store(index, channel < p.pass.source_channels()
                                 ? weight[weight_index(layer, out, in, tap / width, tap % width)]
                                 : T{});
  }
}

template <class T>
TR_DEVICE Pack<uint32_t, 4> rounded(Pack<uint32_t, 4> words) {
  if constexpr (sizeof(T) == 4) {
#pragma unroll
    for (uint32_t& word : words.elements) word = round_to_tf32(word);
  }
  return words;
}

// Lane 4 * g + t holds the rows g, g + 8, g + 16 and g + 24, output g's weights, and piece t of
// each chunk. Both operands order a chunk's channels alike, which is all that a sum needs.
template <class T, bool kInputGrad>
TR_DEVICE void run_job(const FewOutputs& p, int first_row, int phase) {
  using Words = Pack<uint32_t, 4>;
  const Gather& gather = p.gather;
  const Output& output = p.pass.output;
  const int lane = threadIdx.x % kWarpSize, g = lane / 4, t = lane % 4;
  const Taps taps_y = gather.y.taps<kInputGrad>(phase / gather.x.phases);
  const Taps taps_x = gather.x.taps<kInputGrad>(phase % gather.x.phases);
  const int row = first_row + lane;
  const Reach mine = row < gather.cells.pixels
                         ? gather.reach<kInputGrad>(gather.cells.find(row), row, taps_y, taps_x)
                         : Reach::none();
  Reach reaches[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    reaches[i] = {shuffle(mine.pixel, g + 8 * i), shuffle(mine.width, g + 8 * i),
                  shuffle(mine.bounds, g + 8 * i), shuffle(mine.destination, g + 8 * i)};
  }

  float sums[2][4] = {};
  Cursor cursor{0, 0, t * kPackSize<T>};
  int chunk = 0;
#pragma unroll 1
  for (int steps = taps_y.count * taps_x.count * p.chunks; steps > 0; --steps) {
    cursor.channel = (4 * chunk + t) * kPackSize<T>;
    const Tap tap = gather.tap<T>(cursor, 0);
    Words pixels[4], weights{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pixels[i] = load_or_zero<4>(
          gather.address(reaches[i], tap),
          Gather::inside(reaches[i], tap) && cursor.channel < gather.channels.divisor);
    }
    const int y = kInputGrad ? taps_y.first - cursor.y * gather.y.period : cursor.y;
    const int x = kInputGrad ? taps_x.first - cursor.x * gather.x.period : cursor.x;
    const int filters = ((y * gather.x.window.kernel + x) * p.chunks + chunk) * output.channels;
    if (g < output.channels) weights = rounded<T>(Shared<Words>{}.load(4 * filters + lane));
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const Words upper = rounded<T>(pixels[i]), lower = rounded<T>(pixels[i + 1]);
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        const uint32_t a[4] = {upper[k], lower[k], upper[k + 1], lower[k + 1]};
        mma<T>(sums[i / 2], a, weights[k], weights[k + 1]);
      }
    }
    if (++chunk == p.chunks) chunk = 0, ++cursor.x;
    if (cursor.x == taps_x.count) cursor.x = 0, ++cursor.y;
  }

#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int pixel = reaches[i / 2].destination, channel = 2 * t + i % 2;
    if (pixel < 0 || channel >= output.channels) continue;
    const int64_t index = int64_t{pixel} * output.channels + channel;
    const float sum = sums[i / 4][i % 4] + load_bias<T, 1>(output, channel)[0];
    store_global(static_cast<T*>(output.data) + index,
                 T(finish_element<T>(output.residual, output.activation, sum, index)));
  }
}

template <class T, bool kInputGrad>
__global__ void __launch_bounds__(kThreads, kResident)
    few_outputs(const __grid_constant__ FewOutputs p) {
  stage_weights<T>(p);
  sync_block();
  const int64_t first = blockIdx.x * p.block_jobs, end = min(first + p.block_jobs, p.jobs);
  const int phases = kInputGrad ? p.gather.phases() : 1;
  for (int64_t job = first + threadIdx.x / kWarpSize; job < end; job += kWarps) {
    run_job<T, kInputGrad>(p, static_cast<int>(job / phases) * kWarpSize,
                           static_cast<int>(job % phases));
  }
}

}  // namespace

bool try_few_outputs(Context& context, const Pass& pass) {
  const ConvLayer& layer = pass.layer;
  if (pass.output.channels > kMaxOutputs || layer.groups != 1 || pass.output.pooled) return false;
  bool served = false;
  dispatch_cores(layer.dtype, layer.allow_tf32, [&]<class Cores>(Cores) {
    using T = typename Cores::Element;
    if constexpr (std::is_same_v<Cores, TensorCores<T>>) {
      const Card card = current_card(context);
      const int chunks = ceil_div<int>(pass.source_channels(), kChunkBytes / sizeof(T));
      const int64_t bytes = int64_t{tap_count(layer)} * chunks * pass.output.channels * kChunkBytes;
      if (bytes > kSharedBytesWithoutOptIn) return;
      const Gather gather = make_gather(context, layer, pass.input_grad, pass.source, kPackSize<T>);
      const int64_t jobs = int64_t{ceil_div(gather.cells.pixels, kWarpSize)} * gather.phases();
      const int64_t slots =
          card.multiprocessors * std::min<int64_t>(kResident, card.shared_bytes / bytes);
      const FewOutputs p{pass, gather, chunks, jobs, ceil_div(jobs, slots * kWarps) * kWarps};
      const LaunchShape shape{{ceil_div(jobs, p.block_jobs)}, kThreads, static_cast<int>(bytes)};
      pass.input_grad ? launch<few_outputs<T, true>>(context, shape, p)
                      : launch<few_outputs<T, false>>(context, shape, p);
      served = true;
    }
  });
  return served;
}

}  // namespace torchragged::conv
