// Passes that write at most 8 channels: a stem's input gradient, or a network's last layer.
//
// One mma.sync is as wide as the whole output, so a source pixel is used once and staging it in
// shared memory would gain nothing. Warps load fragments straight from L1, where overlapping
// windows meet, and the block keeps all the weights in shared memory.
#include "cuda/conv/math.cuh"
#include "cuda/conv/passes.h"

namespace torchragged::conv {
namespace {

constexpr int kWarps = kBlockThreads / kWarpSize;
constexpr int kMaxOutputs = 8;
constexpr int kChunkBytes = 64;  // Four lanes load 16 bytes each of a pixel.

struct FewOutputs {
  Pass pass;
  Gather gather;
  int chunks;
  int64_t jobs, block_jobs;  // A job is 32 cells of one phase.
  bool paired;  // A lane's two outputs move in one access, so that a warp's accesses adjoin.
};

// As [tap][chunk][output][element], with zeros past the last source channel.
template <class T>
TR_DEVICE void stage_weights(const FewOutputs& p) {
  constexpr unsigned kChunk = kChunkBytes / sizeof(T);
  const ConvLayer& layer = p.pass.layer;
  const unsigned outputs = p.pass.output.channels, width = layer.window.x.kernel;
  const unsigned count = tap_count(layer) * p.chunks * outputs * kChunk;
  for (unsigned index = threadIdx.x; index < count; index += kBlockThreads) {
    const int output = index / kChunk % outputs, chunk = index / kChunk / outputs;
    const int tap = chunk / p.chunks, channel = chunk % p.chunks * kChunk + index % kChunk;
    const int out = p.pass.input_grad ? channel : output, in = p.pass.input_grad ? output : channel;
    const T* weight = static_cast<const T*>(p.pass.weight);
    Shared<T>{}.store(index, channel < p.pass.source_channels()
                                 ? weight[weight_index(layer, out, in, tap / width, tap % width)]
                                 : T{});
  }
}

using Words = Pack<uint32_t, 4>;

// Lane 4 * g + t reads piece t of each chunk of the rows g, g + 8, g + 16 and g + 24, and ends with
// their outputs 2 * t and 2 * t + 1. `add` takes a chunk's weights from filter number `filters` on.
template <class Cores>
struct FewSums;

// A lane holds output g's weights. Both operands order a chunk's channels alike, which is all that
// a sum needs.
template <class T>
struct FewSums<TensorCores<T>> {
  static constexpr int kResident = 3;
  float sums[2][4] = {};

  TR_DEVICE static Words rounded(Words words) {
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (uint32_t& word : words.elements) word = round_to_tf32(word);
    }
    return words;
  }

  TR_DEVICE void add(const Words (&pixels)[4], int filters, int outputs) {
    const int lane = threadIdx.x % kWarpSize;
    Words weights{};
    if (lane / 4 < outputs) weights = rounded(Shared<Words>{}.load(4 * filters + lane));
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const Words upper = rounded(pixels[i]), lower = rounded(pixels[i + 1]);
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        const uint32_t a[4] = {upper[k], lower[k], upper[k + 1], lower[k + 1]};
        mma<T>(sums[i / 2], a, weights[k], weights[k + 1]);
      }
    }
  }

  TR_DEVICE Pack<float, 2> pair(int row) const {
    const int first = row % 2 * 2;
    return {sums[row / 2][first], sums[row / 2][first + 1]};
  }
};

// A lane sums its piece for every output, and the four lanes of a row trade sums at the end.
template <>
struct FewSums<PlainCores<float>> {
  static constexpr int kResident = 2;
  float sums[4][kMaxOutputs] = {};

  TR_DEVICE void add(const Words (&pixels)[4], int filters, int outputs) {
#pragma unroll
    for (int output = 0; output < kMaxOutputs; ++output) {
      if (output >= outputs) break;
      const auto weights = Shared<Pack<float, 4>>{}.load(4 * (filters + output) + threadIdx.x % 4);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        sums[i % 4][output] += bit_cast<float>(pixels[i % 4][i / 4]) * weights[i / 4];
      }
    }
  }

  // Of two lanes `mask` apart, the first gets the total of `low` and the second that of `high`.
  TR_DEVICE static float trade(float low, float high, int mask) {
    const bool second = threadIdx.x & mask;
    return (second ? high : low) + shuffle_xor(second ? low : high, mask);
  }

  TR_DEVICE Pack<float, 2> pair(int row) const {
    float half[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) half[i] = trade(sums[row][i], sums[row][i + 4], 2);
    return {trade(half[0], half[2], 1), trade(half[1], half[3], 1)};
  }
};

template <class T>
TR_DEVICE void write_pair(const FewOutputs& p, int pixel, int channel, Pack<float, 2> sums) {
  const Output& output = p.pass.output;
  if (pixel < 0 || channel >= output.channels) return;
  const int64_t index = int64_t{pixel} * output.channels + channel;
  T* to = static_cast<T*>(output.data) + index;
  if (p.paired) {
    if (output.residual != nullptr) {
      const auto residual = load_pack<2>(static_cast<const T*>(output.residual) + index);
      sums = sums + Pack<float, 2>{float(residual[0]), float(residual[1])};
    }
    return store_narrowed(
        to, activate_pack(sums + load_bias<T, 2>(output, channel), output.activation));
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (channel + i == output.channels) break;
    const float sum = sums[i] + load_bias<T, 1>(output, channel + i)[0];
    store_global(to + i, T(finish_element<T>(output.residual, output.activation, sum, index + i)));
  }
}

template <class Cores, bool kInputGrad>
TR_DEVICE void run_job(const FewOutputs& p, int first_row, int phase) {
  using T = typename Cores::Element;
  const Gather& gather = p.gather;
  const Output& output = p.pass.output;
  const int lane = threadIdx.x % kWarpSize, g = lane / 4, t = lane % 4;
  const Phase taps = gather.phase<false, kInputGrad>(phase);
  const Taps &taps_y = taps.y, &taps_x = taps.x;
  const int row = first_row + lane;
  const Reach mine = row < gather.cells.pixels
                         ? gather.reach<false, kInputGrad>(gather.cells.find(row), row, taps).reach
                         : Reach::none();
  Reach reaches[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    reaches[i] = {shuffle(mine.pixel, g + 8 * i), shuffle(mine.width, g + 8 * i),
                  shuffle(mine.bounds, g + 8 * i), shuffle(mine.destination, g + 8 * i)};
  }

  FewSums<Cores> sums;
  Cursor cursor{0, 0, 0, t * kPackSize<T>};
  int chunk = 0;
#pragma unroll 1
  for (int steps = taps_y.count * taps_x.count * p.chunks; steps > 0; --steps) {
    cursor.channel = (4 * chunk + t) * kPackSize<T>;
    const Tap tap = gather.tap<T>(cursor, 0);
    Words pixels[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pixels[i] = load_or_zero<4>(
          gather.address<false>({reaches[i], {}}, tap),
          Gather::inside<false>({reaches[i], {}}, tap) && cursor.channel < gather.channels.divisor);
    }
    const int y = kInputGrad ? taps_y.first - cursor.y * gather.y.period : cursor.y;
    const int x = kInputGrad ? taps_x.first - cursor.x * gather.x.period : cursor.x;
    const int filters = ((y * gather.x.window.kernel + x) * p.chunks + chunk) * output.channels;
    sums.add(pixels, filters, output.channels);
    if (++chunk == p.chunks) chunk = 0, ++cursor.x;
    if (cursor.x == taps_x.count) cursor.x = 0, ++cursor.y;
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) write_pair<T>(p, reaches[i].destination, 2 * t, sums.pair(i));
}

template <class Cores, bool kInputGrad>
__global__ void __launch_bounds__(kBlockThreads, FewSums<Cores>::kResident)
    few_outputs(const __grid_constant__ FewOutputs p) {
  stage_weights<typename Cores::Element>(p);
  sync_block();
  const int64_t first = blockIdx.x * p.block_jobs, end = min(first + p.block_jobs, p.jobs);
  const int phases = kInputGrad ? p.gather.phases() : 1;
  for (int64_t job = first + threadIdx.x / kWarpSize; job < end; job += kWarps) {
    run_job<Cores, kInputGrad>(p, static_cast<int>(job / phases) * kWarpSize,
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
    if constexpr (sizeof(T) <= 4) {
      const Card card = current_card(context);
      const int chunks = ceil_div<int>(pass.source_channels(), kChunkBytes / sizeof(T));
      const int64_t bytes = int64_t{tap_count(layer)} * chunks * pass.output.channels * kChunkBytes;
      if (bytes > kSharedBytesWithoutOptIn) return;
      const Gather gather = make_gather(context, layer, pass.input_grad, pass.source, kPackSize<T>);
      const int64_t jobs = int64_t{ceil_div(gather.cells.pixels, kWarpSize)} * gather.phases();
      const int64_t slots = card.multiprocessors *
                            std::min<int64_t>(FewSums<Cores>::kResident, card.shared_bytes / bytes);
      const bool paired = pass.output.channels % 2 == 0 && all_aligned(pass.output.residual);
      const FewOutputs p{.pass = pass,
                         .gather = gather,
                         .chunks = chunks,
                         .jobs = jobs,
                         .block_jobs = ceil_div(jobs, slots * kWarps) * kWarps,
                         .paired = paired};
      const LaunchShape shape{
          {ceil_div(jobs, p.block_jobs)}, kBlockThreads, static_cast<int>(bytes)};
      pass.input_grad ? launch<few_outputs<Cores, true>>(context, shape, p)
                      : launch<few_outputs<Cores, false>>(context, shape, p);
      served = true;
    }
  });
  return served;
}

}  // namespace torchragged::conv
