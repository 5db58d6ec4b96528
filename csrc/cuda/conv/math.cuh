// The main loop of a matrix product, on tensor cores or on ordinary ones.
#pragma once

#include "cuda/conv/tile.cuh"
#include "cuda/ptx.cuh"

namespace torchragged::conv {

enum class Side { kLeft, kRight };

// mma.sync on float16, bfloat16 or, for float, TF32. A fragment is 16 rows or columns of an
// operand by one slice of its depth.
template <class T>
struct TensorCores {
  using Element = T;
  static constexpr int kSliceBytes = 32;

  template <Side kSide>
  struct Fragment {
    uint32_t words[4];

    // Word w holds one of four quarters, in the order in which mma.sync wants its registers.
    TR_DEVICE static int far_half(int w) { return kSide == Side::kLeft ? w % 2 : w / 2; }
    TR_DEVICE static int deep_half(int w) { return kSide == Side::kLeft ? w / 2 : w % 2; }

    // The warp's share is kExtent rows or columns from `warp_first` on, and this is at `first` in
    // it.
    template <class Layout, int kExtent>
    TR_DEVICE void load(int base, int warp_first, int first, int slice) {
      const int lane = threadIdx.x % kWarpSize;
      const int far = 8 * far_half(lane / 8), deep = deep_half(lane / 8);
      const auto across = [&](int row, int near, int further) {
        if ((kExtent & (kExtent - 1)) != 0) near += further, further = 0;
        return Layout::shifted(base + Layout::offset(row, (warp_first + near) * sizeof(T)),
                               further * sizeof(T));
      };
      if constexpr (Layout::kAlongDepth) {
        const int piece =
            Layout::offset(warp_first + far + lane % 8, slice * kSliceBytes + 16 * deep);
        load_matrices<false>(words, base + piece + first * Layout::kPitch);
      } else if constexpr (sizeof(T) == 2) {
        load_matrices<true>(words,
                            across(8 * deep + lane % 8, far, first) + slice * 16 * Layout::kPitch);
      } else {
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const int rows = slice * 8 + 4 * deep_half(w);  // This swizzle repeats every 4 rows.
          words[w] = load_shared<uint32_t>(across(lane % 4, lane / 4, first + 8 * far_half(w)) +
                                           rows * Layout::kPitch);
        }
      }
    }

    // Apart from `load`, so that nothing waits for a fragment before its turn.
    TR_DEVICE void round() {
      if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (uint32_t& word : words) word = round_to_tf32(word);
      }
    }
  };

  TR_DEVICE static void multiply(float (&sums)[4], const Fragment<Side::kLeft>& a,
                                 const Fragment<Side::kRight>& b, int half) {
    mma<T>(sums, a.words, b.words[2 * half], b.words[2 * half + 1]);
  }
};

// Fused multiply-adds in true float32 or float64. Each thread has the same sums as above.
template <class T>
struct PlainCores {
  using Element = T;
  static constexpr int kSliceBytes = 8;
  static constexpr int kSlice = kSliceBytes / sizeof(T);

  template <Side kSide>
  struct Fragment {
    static constexpr int kCount = kSide == Side::kLeft ? 2 : 4;
    Pack<T, kSlice> lines[kCount];

    template <class Layout, int>
    TR_DEVICE void load(int base, int warp_first, int first, int slice) {
      const int lane = threadIdx.x % kWarpSize;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int near = warp_first + (kSide == Side::kLeft ? lane / 4 : lane % 4 * 2 + i % 2);
        const int far = first + 8 * (kSide == Side::kLeft ? i : i / 2);
        if constexpr (Layout::kAlongDepth) {
          lines[i] = load_shared<Pack<T, kSlice>>(base + far * Layout::kPitch +
                                                  Layout::offset(near, slice * kSliceBytes));
        } else {
#pragma unroll
          for (int k = 0; k < kSlice; ++k) {
            lines[i][k] =
                load_shared<T>(base + Layout::offset(slice * kSlice + k, (far + near) * sizeof(T)));
          }
        }
      }
    }

    TR_DEVICE void round() {}
  };

  TR_DEVICE static void multiply(T (&sums)[4], const Fragment<Side::kLeft>& a,
                                 const Fragment<Side::kRight>& b, int half) {
#pragma unroll
    for (int k = 0; k < kSlice; ++k) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += a.lines[i / 2][k] * b.lines[2 * half + i % 2][k];
    }
  }
};

struct Nothing {
  TR_DEVICE void operator()() const {}
};

// Adds `steps` steps of left times right to the sums, and leaves the stages free.
//
// fetch(offset) starts the copies of the next step into a stage: the left operand, then the right.
// It is called past the last step too, and must then copy zeros. Copies run stages - 1 steps ahead
// of the products, and the fragments one slice ahead.
// prepare() runs between each fetch and the next barrier.
template <class Left, class Right, class Cores, class A, class Tile, class Fetch,
          class Prepare = Nothing>
TR_DEVICE void accumulate(Cores, Sums<A, Tile>& sums, int steps, const Fetch& fetch,
                          const Prepare& prepare = {}) {
  constexpr int kSlices = Tile::kDepthBytes / Cores::kSliceBytes;
  constexpr int kDown = Tile::kWarpRows / 16, kAcross = Tile::kWarpColumns / 16;
  constexpr int kStageBytes = Tile::kStageBytes, kLastStage = (Tile::kStages - 1) * kStageBytes;
  static_assert(kSlices % 2 == 0 && Tile::kStages >= 3);
  typename Cores::template Fragment<Side::kLeft> a[2][kDown] = {};
  typename Cores::template Fragment<Side::kRight> b[2][kAcross] = {};

  const auto load_slice = [&](int stage, int slice) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      a[slice % 2][i].template load<Left, Tile::kWarpRows>(stage, sums.warp_row(), 16 * i, slice);
    }
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      b[slice % 2][j].template load<Right, Tile::kWarpColumns>(stage + Left::kBytes,
                                                               sums.warp_column(), 16 * j, slice);
    }
  };
  const auto round_slice = [&](int slice) {
#pragma unroll
    for (auto& fragment : a[slice % 2]) fragment.round();
#pragma unroll
    for (auto& fragment : b[slice % 2]) fragment.round();
  };
  const auto multiply_slice = [&](int slice) {
#pragma unroll
    for (int j = 0; j < 2 * kAcross; ++j) {
#pragma unroll
      for (int turn = 0; turn < kDown; ++turn) {
        const int i = j % 2 == 0 ? turn : kDown - 1 - turn;  // Each product reuses an operand.
        Cores::multiply(sums.blocks[i][j], a[slice % 2][i], b[slice % 2][j / 2], j % 2);
      }
    }
  };

#pragma unroll 1
  for (int stage = 0; stage < kLastStage; stage += kStageBytes) {
    fetch(stage);
    commit_copies();
    prepare();
  }
  // A step's last slice is multiplied in the next turn of the loop, where it covers the first loads
  // after the barrier. Within one turn the assembler would move it ahead of the barrier.
  int reading = 0, writing = kLastStage;
#pragma unroll 1
  for (int step = 0;; ++step) {
    wait_copies<Tile::kStages - 2>();
    sync_block();
    load_slice(reading, 0);
    round_slice(kSlices - 1);
    if (step > 0) multiply_slice(kSlices - 1);
    if (step == steps) break;
#pragma unroll
    for (int slice = 1; slice < kSlices; ++slice) {
      load_slice(reading, slice);
      if (slice == 1) {
        fetch(writing);
        commit_copies();
      }
      round_slice(slice - 1);
      multiply_slice(slice - 1);
    }
    prepare();
    writing = reading;
    reading = reading == kLastStage ? 0 : reading + kStageBytes;
  }
  wait_copies<0>();
  sync_block();
}

// Calls body(Cores{}) for the cores that serve a layer.
template <class Body>
void dispatch_cores(Dtype dtype, bool allow_tf32, const Body& body) {
  dispatch(dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      body(TensorCores<T>{});
    } else if (sizeof(T) == 4 && allow_tf32) {
      body(TensorCores<float>{});
    } else {
      body(PlainCores<T>{});
    }
  });
}

}  // namespace torchragged::conv
