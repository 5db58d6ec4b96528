// The main loop on Hopper: the same copies as for mma.sync, read by wgmma where they land.
#pragma once

#include "cuda/conv/math.cuh"

namespace torchragged::conv {

template <class T>
struct WarpgroupCores {
  using Element = T;
};

// How wgmma finds 16 elements' depth of an operand that starts on a multiple of 1024 bytes.
template <class Layout>
TR_DEVICE uint64_t describe(int base, int slice) {
  static_assert(Layout::kPitch == kLineBytes);
  constexpr uint64_t kSwizzle128 = 1, kToNextEightRows = 8 * kLineBytes / 16;
  constexpr uint64_t kToNextPanel = Layout::kAlongDepth ? 1 : Layout::kPanelBytes / 16;
  constexpr int kToNextSlice = Layout::kAlongDepth ? 32 : 16 * kLineBytes;
  const uint32_t start = shared_address(base) / 16 % (1 << 14) + slice * (kToNextSlice / 16);
  return start | kToNextPanel << 16 | kToNextEightRows << 32 | kSwizzle128 << 62;
}

// Each four warps take 64 rows. A block that has its multiprocessor to itself leaves one step's
// products running while it waits for the next step's copies, at the price of a stage.
template <class Left, class Right, class T, class Tile, class Fetch>
TR_DEVICE void accumulate(WarpgroupCores<T>, Sums<float, Tile>& sums, int steps,
                          const Fetch& fetch) {
  constexpr int kRunning = Tile::kResident == 1 ? 1 : 0, kAhead = Tile::kStages - 1 - kRunning;
  constexpr int kStageBytes = Tile::kStageBytes, kLastStage = (Tile::kStages - 1) * kStageBytes;
  static_assert(Tile::kWarpRows == 16 && Tile::kWarpColumns == Tile::kColumns);
  static_assert(Tile::kRows % 64 == 0 && Tile::kDepthBytes == kLineBytes && kAhead >= 2);
  if constexpr (kTargetHasWgmma) {
    // The shuffle tells the compiler that descriptors can live in uniform registers.
    const int my_rows = shuffle(sums.warp_row() / 64, 0) * 64 * kLineBytes;
    int reading = 0, writing = 0;
#pragma unroll 1
    for (; writing < kAhead * kStageBytes; writing += kStageBytes) {
      fetch(writing);
      commit_copies();
    }
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      wait_copies<kAhead - 1>();
      fence_async_proxy();
      sync_block();
      begin_wgmma(sums.blocks[0]);
#pragma unroll
      for (int slice = 0; slice < 4; ++slice) {
        wgmma<T, !Right::kAlongDepth>(sums.blocks[0], describe<Left>(reading + my_rows, slice),
                                      describe<Right>(reading + Left::kBytes, slice));
      }
      commit_wgmma();
      fetch(writing);
      commit_copies();
      reading = reading == kLastStage ? 0 : reading + kStageBytes;
      writing = writing == kLastStage ? 0 : writing + kStageBytes;
      wait_wgmma<kRunning>(sums.blocks[0]);
    }
    wait_wgmma<0>(sums.blocks[0]);
    wait_copies<0>();
    sync_block();
  } else {
    trap();
  }
}

}  // namespace torchragged::conv
