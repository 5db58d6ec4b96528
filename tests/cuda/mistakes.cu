// Small kernels that are right unless asked to make one mistake, which the emulator must catch.
#include <string_view>

#include "cuda/conv/wgmma.cuh"
#include "standalone.h"

namespace torchragged {
namespace {

using Mistake = std::string_view;

constexpr int kThreads = 128, kStageBytes = kThreads * 16;

// Two stages of copies. Each thread reads what one of another warp has copied.
__global__ void pipeline(const float* input, float* output, Mistake mistake) {
  const int thread = threadIdx.x;
  const auto fetch = [&](int step) {
    const int shift = mistake == "overread" ? 4 : mistake == "misaligned source" ? 1 : 0;
    const int pitch = mistake == "half-used sectors" ? 8 : 4;
    const float* source = input + (step * kThreads * 4 + thread * pitch) % 2048 + shift;
    const int stage = mistake == "stage out of bounds" ? step : step % 2;
    copy_async<16, false>(stage * kStageBytes + thread * 16, reinterpret_cast<uintptr_t>(source),
                          step < 4);
    if (mistake != "no commit") commit_copies();
  };
  fetch(0);
  float total = 0;
  for (int step = 0; step < 4; ++step) {
    fetch(step + 1);
    if (mistake == "short wait") {
      wait_copies<2>();
    } else if (mistake != "no wait") {
      wait_copies<1>();
    }
    if (mistake == "warp barrier before reading") {
      sync_warp();
    } else {
      sync_block();
    }
    const int offset = step % 2 * kStageBytes + (thread ^ kWarpSize) * 16;
    total += mistake == "bank conflicts" ? load_shared<float>(offset)
                                         : load_shared<Pack<float, 4>>(offset)[0];
    if (mistake != "no barrier before refilling") sync_block();
    if (mistake == "barrier in a branch" && thread < 64) sync_block();
  }
  if (mistake != "no last wait") wait_copies<0>();
  store_global(output + thread, total);
}

// Lanes swap values through shared memory, twice, and then by a shuffle.
__global__ void exchange(const float* input, float* output, Mistake mistake) {
  const Shared<float> shared;
  const int thread = threadIdx.x;
  float value = input[thread];
  for (int round = 0; round < 2; ++round) {
    shared.store(mistake == "two writers" ? thread / 2 : thread, value);
    if (mistake != "no warp barrier") sync_warp();
    value = shared.load(mistake == "unwritten" ? thread + kThreads : thread ^ 1 << round);
    if (mistake != "no warp barrier before overwriting") sync_warp();
  }
  if (mistake == "overwriting another warp's operand") {
    sync_block();
    value = shared.load(thread % kWarpSize);
    if (thread == kThreads - 1) shared.store(kWarpSize - 1, value);
  }
  if (mistake == "early return" && thread == 5) return;
  output[thread] = shuffle_xor(value, 4);
}

// One step of wgmma on ones, after which the operands are overwritten.
__global__ void warpgroup_product(const float*, float* output, Mistake mistake) {
  using Layout = conv::Operand<BFloat16, 64, 64, true>;
  const auto fill = [] {
    for (int index = threadIdx.x; index < 64 * 64; index += kThreads) {
      Shared<BFloat16>{}.store(index, BFloat16(1));
    }
  };
  if (mistake == "fence before the writes") fence_async_proxy();
  fill();
  if (mistake.find("fence") == Mistake::npos) fence_async_proxy();
  sync_block();
  if (mistake == "fence after the barrier") fence_async_proxy();
  float sums[8][4] = {};
  if (mistake != "no begin") begin_wgmma(sums);
  wgmma<BFloat16, false>(sums, conv::describe<Layout>(0, 0), conv::describe<Layout>(0, 1));
  commit_wgmma();
  if (mistake != "late wait" && mistake != "no wait") wait_wgmma<0>(sums);
  sync_block();
  fill();
  sync_block();
  if (mistake == "late wait") wait_wgmma<0>(sums);
  output[threadIdx.x] = sums[7][3];
}

}  // namespace

// `input` has 2048 elements and `output` 128.
TR_EXPORT const char* run_with_mistake(const char* kernel, const char* name, const float* input,
                                       float* output) {
  const Mistake mistake = name;
  return run_standalone(true, [&](Context& context) {
    LaunchShape shape{{mistake == "empty grid" ? 0 : 1, mistake == "tall grid" ? 65536 : 1},
                      kThreads,
                      mistake == "too much shared memory" ? 228 << 10 : 2 * kStageBytes};
    if (kernel == Mistake("pipeline")) launch<pipeline>(context, shape, input, output, mistake);
    if (kernel == Mistake("exchange")) launch<exchange>(context, shape, input, output, mistake);
    shape.shared_bytes = 64 * 128;
    if (kernel == Mistake("wgmma"))
      launch<warpgroup_product>(context, shape, input, output, mistake);
  });
}

}  // namespace torchragged
