// Each wrapper of cuda/ptx.cuh alone, with registers read from memory and written back as they are.
// tests/cuda/test_instructions.py builds this for the emulator and for a card.
#include <map>

#include "cuda/ptx.cuh"
#include "standalone.h"

namespace torchragged {
namespace {

using Words = Pack<uint32_t, 4>;
using Floats = Pack<float, 4>;

constexpr int kWarpgroup = 4 * kWarpSize;
constexpr int kSharedBytes = 64 << 10;  // More than a kernel gets without asking.

struct Buffers {
  const Words *a, *b;
  Words* out;
};

template <class T>
__global__ void probe_mma(Buffers p) {
  const Words a = p.a[threadIdx.x], b = p.b[threadIdx.x];
  auto sums = bit_cast<Floats>(p.out[threadIdx.x]);
  mma<T>(sums.elements, a.elements, b[0], b[1]);
  p.out[threadIdx.x] = bit_cast<Words>(sums);
}

template <bool kTranspose>
__global__ void probe_matrices(Buffers p) {
  Shared<Words>{}.store(threadIdx.x, p.a[threadIdx.x]);
  sync_warp();
  Words words;
  load_matrices<kTranspose>(words.elements, 16 * threadIdx.x);
  p.out[threadIdx.x] = words;
}

// Six ways to move a lane's 16 bytes. Every third lane names no memory and must get zeros.
__global__ void probe_copies(Buffers p) {
  const int lane = threadIdx.x;
  const bool valid = lane % 3 != 0;
  const uintptr_t source = valid ? reinterpret_cast<uintptr_t>(p.a + lane) : 0;
  const Shared<Words> shared;
  for (int way = 0; way < 3; ++way) shared.store(way * kWarpSize + lane, p.b[lane]);
  copy_async<16, false>(16 * lane, source, valid);
  commit_copies();
  copy_async<16, true>(16 * (kWarpSize + lane), source, valid);
  copy_async<8, true>(16 * (2 * kWarpSize + lane), source, valid);
  copy_async<4, true>(16 * (2 * kWarpSize + lane) + 8, source + 8, valid);
  copy_async<4, true>(16 * (2 * kWarpSize + lane) + 12, source + 12, valid);
  commit_copies();
  wait_copies<1>();
  p.out[lane] = shared.load(lane);
  wait_copies<0>();
  for (int way = 1; way < 3; ++way)
    p.out[way * kWarpSize + lane] = shared.load(way * kWarpSize + lane);
  p.out[3 * kWarpSize + lane] = load_or_zero<4>(source, valid);
  const auto low = load_or_zero<2>(source, valid), high = load_or_zero<2>(source + 8, valid);
  p.out[4 * kWarpSize + lane] = {low[0], low[1], high[0], high[1]};
  const auto word = [&](int byte) {
    return load_short_or_zero(source + byte, valid) | load_short_or_zero(source + byte + 2, valid)
                                                          << 16;
  };
  p.out[5 * kWarpSize + lane] = {word(0), word(4), word(8), word(12)};
}

__global__ void probe_conversions(Buffers p) {
  const Words words = p.a[threadIdx.x];
  const auto values = bit_cast<Floats>(words);
  p.out[threadIdx.x] = {round_to_tf32(words[0]) & ~0x1fffu, narrow_pair<Half>(values[0], values[1]),
                        narrow_pair<BFloat16>(values[0], values[1]),
                        shuffle_xor(words[2], 5) - shuffle(words[3], 7)};
}

// `a` is all of shared memory. `b` holds four pairs of descriptors, which count from its start.
template <class T, int kColumns, bool kTransposeB>
__global__ void probe_wgmma(Buffers p) {
  if constexpr (kTargetHasWgmma) {
    for (int index = threadIdx.x; index < kSharedBytes / 16; index += kWarpgroup) {
      copy_async<16, false>(16 * index, reinterpret_cast<uintptr_t>(p.a + index), true);
    }
    commit_copies();
    wait_copies<0>();
    fence_async_proxy();
    sync_block();
    const uint64_t start = shared_address(0) / 16 % (1 << 14);
    float sums[kColumns / 8][4] = {};
    begin_wgmma(sums);
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      const auto pair = bit_cast<Pack<uint64_t, 2>>(p.b[slice]);
      wgmma<T, kTransposeB>(sums, pair[0] + start, pair[1] + start);
    }
    commit_wgmma();
    wait_wgmma<0>(sums);
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      p.out[threadIdx.x * (kColumns / 8) + j] =
          bit_cast<Words>(Floats{sums[j][0], sums[j][1], sums[j][2], sums[j][3]});
    }
  }
}

template <auto kKernel, int kThreads = kWarpSize>
void run(const Context& context, Buffers buffers) {
  launch<kKernel>(context, {{1}, kThreads, kSharedBytes}, buffers);
}

using Probes = std::map<std::string, void (*)(const Context&, Buffers)>;

template <class T, int... kColumns>
void add_wgmma(Probes& probes, const std::string& name) {
  ((probes[name + std::to_string(kColumns)] = run<probe_wgmma<T, kColumns, false>, kWarpgroup>,
    probes[name + std::to_string(kColumns) + " transposed"] =
        run<probe_wgmma<T, kColumns, true>, kWarpgroup>),
   ...);
}

}  // namespace

TR_EXPORT const char* run_probe(const char* name, const Words* a, const Words* b, Words* out) {
  Probes probes{{"mma float16", run<probe_mma<Half>>},
                {"mma bfloat16", run<probe_mma<BFloat16>>},
                {"mma float32", run<probe_mma<float>>},
                {"ldmatrix", run<probe_matrices<false>>},
                {"ldmatrix transposed", run<probe_matrices<true>>},
                {"copies", run<probe_copies>},
                {"conversions", run<probe_conversions>}};
  add_wgmma<Half, 64, 128, 256>(probes, "wgmma float16 ");
  add_wgmma<BFloat16, 64, 128, 256>(probes, "wgmma bfloat16 ");
  return run_standalone(false, [&](Context& context) { probes.at(name)(context, {a, b, out}); });
}

}  // namespace torchragged
