// The shape of a block's share of a matrix product, and how its operands lie in shared memory.
#pragma once

#include <algorithm>

#include "cuda/device.cuh"

namespace torchragged::conv {

constexpr int kLineBytes = 128;  // One pass over all banks.

// A step covers kBytes of the summed axis. kBlocks blocks should fit a multiprocessor's registers.
template <int kM, int kN, int kBytes, int kWarpM, int kWarpN, int kStageCount, int kBlocks>
struct Tiling {
  static constexpr int kRows = kM, kColumns = kN, kDepthBytes = kBytes;
  static constexpr int kWarpRows = kWarpM, kWarpColumns = kWarpN;
  static constexpr int kStages = kStageCount, kResident = kBlocks;
  static constexpr int kThreads = kRows / kWarpRows * (kColumns / kWarpColumns) * kWarpSize;
  static constexpr int kStageBytes = (kRows + kColumns) * kDepthBytes;
};

// One operand of one stage, `kExtent` rows or columns of the product by `kDepth` summed elements.
//
// It is stored as it lies in global memory: with the summed axis contiguous, or across it. Rows
// longer than a line are cut into panels. The 16-byte pieces of a row are permuted, so that neither
// filling rows nor reading the same piece of 8 rows meets a bank twice. With rows of a whole line
// this is wgmma's 128-byte swizzle.
template <class T, int kExtent, int kDepth, bool kDepthContiguous>
struct Operand {
  static constexpr bool kAlongDepth = kDepthContiguous;
  static constexpr int kRows = kAlongDepth ? kExtent : kDepth;
  static constexpr int kRowBytes = (kAlongDepth ? kDepth : kExtent) * sizeof(T);
  static constexpr int kPitch = std::min(kRowBytes, kLineBytes);
  static constexpr int kPanels = kRowBytes / kPitch;
  static constexpr int kPanelBytes = kRows * kPitch;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert((kPitch == 64 || kPitch == 128) && kRowBytes % kPitch == 0 && kRows % 8 == 0);

  // Moving by a multiple of 8 rows adds that many pitches.
  TR_DEVICE static int offset(unsigned row, unsigned byte) {
    // Words that lie across the summed axis are read 32 bytes from each of 4 rows at a time.
    const unsigned twist = kPitch == 64                     ? row / 2 % 4
                           : !kAlongDepth && sizeof(T) == 4 ? row % 4 * 2
                                                            : row % 8;
    return byte / kPitch * kPanelBytes + row * kPitch + (byte % kPitch ^ twist * 16);
  }

  // The same row, `bytes` further on, which must share no bit with the byte that `offset` is of.
  // Applied after the stage is added, this spares a register for each such place.
  TR_DEVICE static int shifted(int offset, int bytes) {
    return (offset ^ bytes % kPitch) + bytes / kPitch * kPanelBytes;
  }
};

// A thread's sums: 16x8 blocks of its warp's share, laid out as mma.sync leaves them.
template <class A, class Tile>
struct Sums {
  static constexpr int kDown = Tile::kWarpRows / 16, kAcross = Tile::kWarpColumns / 8;
  static constexpr int kWarpsAcross = Tile::kColumns / Tile::kWarpColumns;

  A blocks[kDown][kAcross][4] = {};

  TR_DEVICE static int warp_row() {
    return threadIdx.x / kWarpSize / kWarpsAcross * Tile::kWarpRows;
  }
  TR_DEVICE static int warp_column() {
    return threadIdx.x / kWarpSize % kWarpsAcross * Tile::kWarpColumns;
  }

  TR_DEVICE static int row() { return warp_row() + threadIdx.x % kWarpSize / 4; }
  TR_DEVICE static int column() { return warp_column() + threadIdx.x % 4 * 2; }

  // Calls visit(down, right, pair) for each two neighbours, that far from row() and column().
  template <class Visit>
  TR_DEVICE void for_each_pair(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < 2 * kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const A* pair = &blocks[i / 2][j][i % 2 * 2];
        visit(8 * i, 8 * j, Pack<A, 2>{pair[0], pair[1]});
      }
    }
  }
};

}  // namespace torchragged::conv
