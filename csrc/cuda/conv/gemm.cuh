// The forward pass and the input gradient as an implicit matrix product: rows are pixels, across
// images; columns are one group's channels; the sum runs over taps and source channels.
#pragma once

#include "cuda/conv/choice.h"
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/math.cuh"
#include "cuda/conv/passes.h"

namespace torchragged::conv {

struct WindowGemm {
  Gather gather;
  Filters filters;
  Output output;
  Divider column_tiles, groups;
  bool packed;
};

enum class Kind { kForward, kStemForward, kInputGrad, kVolumeForward, kVolumeInputGrad };

template <Kind kKind>
constexpr bool kIsVolume = kKind == Kind::kVolumeForward || kKind == Kind::kVolumeInputGrad;

// The rows' table follows the stages, whose place the sums take at the end.
template <class T, class Tile>
constexpr int kTableOffset = std::max<int>(Tile::kStages * Tile::kStageBytes,
                                           Tile::kRows* Tile::kColumns * sizeof(Accumulator<T>));

template <Kind kKind, class Cores, class Tile, bool kByElement>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident)
    window_gemm(const __grid_constant__ WindowGemm p) {
  using T = typename Cores::Element;
  constexpr bool kInputGrad = kKind == Kind::kInputGrad || kKind == Kind::kVolumeInputGrad;
  constexpr bool kVolume = kIsVolume<kKind>;
  constexpr int kDepth = Tile::kDepthBytes / sizeof(T), kThreads = Tile::kThreads;
  using Copy = Unit<T, kKind == Kind::kStemForward>;
  using Left = Operand<T, Tile::kRows, kDepth, true>;
  using Right = Operand<T, Tile::kColumns, kDepth, !kInputGrad>;
  using UnitLoader =
      std::conditional_t<kInputGrad, ReversedFilterLoader<kVolume, Right, Copy, kThreads>,
                         FilterLoader<Right, Copy, kThreads>>;
  using RightLoader =
      std::conditional_t<kByElement, ElementFilterLoader<Right, T, kThreads>, UnitLoader>;
  const Gather& gather = p.gather;
  Output output = p.output;
  if constexpr (kInputGrad) {  // As the host has them; saying so drops their code.
    output.residual = nullptr;
    output.activation = Activation::kNone;
    output.pooled = false;
  }

  // Blocks that read the same pixels are neighbours, so that they meet in L2.
  const int past_columns = p.column_tiles.quotient(blockIdx.x);
  const int column = (blockIdx.x - past_columns * p.column_tiles.divisor) * Tile::kColumns;
  const unsigned past_groups = p.groups.quotient(past_columns);
  const int group = past_columns - past_groups * p.groups.divisor;
  const unsigned phases = kInputGrad ? gather.phases() : 1, phase = past_groups % phases;
  const int first_row = past_groups / phases * Tile::kRows;
  const Phase taps = gather.phase<kVolume, kInputGrad>(phase);

  const RowTable<kVolume, Tile::kRows> table{{kTableOffset<T, Tile>}};
#pragma unroll 1
  for (int index = threadIdx.x; index < Tile::kRows; index += kThreads) {
    const int row = first_row + index;
    Row entry = Row::none();
    if (row < gather.cells.pixels) {
      const int image = gather.cells.find(row);
      entry = gather.reach<kVolume, kInputGrad>(image, row, taps);
      if (output.pooled) entry.reach.destination = image;
    }
    table.store(index, entry);
  }
  sync_block();

  constexpr int kMostKept =
      kInputGrad || kVolume || Tile::kResident == 1 ? 4 : 8;  // More would spill.
  WindowLoader<kVolume, Left, Copy, kThreads, kMostKept> left(gather, taps, table);
  RightLoader right(gather, p.filters, taps, group, column);
  Sums<Accumulator<T>, Tile> sums;
  const int steps =
      ceil_div(taps.z.count * taps.y.count * taps.x.count * gather.channels.divisor, kDepth);
  const auto fetch = [&](int stage) {
    left.fetch(gather, group, stage);
    right.fetch(gather, p.filters, stage + Left::kBytes);
  };
  if constexpr (kByElement) {
    accumulate<Left, Right>(Cores{}, sums, steps, fetch, [&] { right.store(); });
  } else {
    accumulate<Left, Right>(Cores{}, sums, steps, fetch);
  }
  Epilogue<T, Tile>(output, table.reaches, first_row, group, column).write(sums, p.packed);
}

template <Kind kKind, class Cores, bool kByElement = false, class Choices>
void run_window_gemm(Context& context, const Pass& pass, Choices choices) {
  using T = typename Cores::Element;
  constexpr int kUnit = Unit<T, kKind == Kind::kStemForward>::kElements;
  const ConvLayer& layer = pass.layer;
  WindowGemm p{};
  p.gather = make_gather(context, layer, pass.input_grad, pass.source, kUnit);
  p.filters = align_filters(context, pass, kByElement ? 1 : kUnit);
  p.groups = Divider(layer.groups);
  p.packed = pass.output.group_channels % kPackSize<T> == 0 &&
             all_aligned(pass.output.residual, pass.output.data);

  const Card card = current_card(context);
  const int64_t phases = p.gather.phases();
  const Product product{p.gather.cells.pixels, pass.output.group_channels,
                        int64_t{tap_count(layer)} * p.gather.channels.divisor / phases,
                        layer.groups * phases};
  const auto shared_bytes = []<class Tile>(Tile) {
    return kTableOffset<T, Tile> + RowTable<kIsVolume<kKind>, Tile::kRows>::kBytes;
  };
  const auto cost = [&](const Candidate& tile) { return tile_cost(card, product, tile); };
  with_best_tile(choices, context, card, "cuda_tile", shared_bytes, cost,
                 [&]<class Tile>(Tile, const Candidate& tile) {
                   p.column_tiles = Divider(ceil_div(pass.output.group_channels, Tile::kColumns));
                   p.output = begin_output(context, pass, kRunLength<Tile>);
                   launch<window_gemm<kKind, Cores, Tile, kByElement>>(
                       context, {{product.blocks(tile)}, Tile::kThreads, tile.shared_bytes}, p);
                   end_output(context, pass, p.output, kRunLength<Tile>);
                 });
}

// Rows, columns, bytes a step; a warp's rows and columns; stages; resident blocks.
using Tile256x128 = Tiling<256, 128, 128, 64, 64, 3, 1>;
using Tile128x128 = Tiling<128, 128, 64, 64, 64, 4, 2>;
using Tile256x64 = Tiling<256, 64, 64, 64, 64, 3, 2>;
using Tile128x64 = Tiling<128, 64, 64, 64, 32, 4, 3>;
using Tile64x64 = Tiling<64, 64, 128, 32, 32, 3, 3>;
using Tile128x32 = Tiling<128, 32, 64, 32, 32, 3, 3>;
// With fewer blocks, for kernels that need more registers.
using RoomyTile128x64 = Tiling<128, 64, 64, 64, 32, 4, 2>;
using DoubleTile = Tiling<64, 64, 128, 32, 32, 3, 2>;

template <Kind kKind>
void run_general_gemm(Context& context, const Pass& pass) {
  dispatch_cores(pass.layer.dtype, pass.layer.allow_tf32, [&]<class Cores>(Cores) {
    using T = typename Cores::Element;
    if (reads_by_element(context, pass, kPackSize<T>)) {
      using Tile = std::conditional_t<sizeof(T) == 8, DoubleTile, RoomyTile128x64>;
      return run_window_gemm<kKind, Cores, true>(context, pass, Tiles<Tile>{});
    }
    const auto run = [&](auto choices) { run_window_gemm<kKind, Cores>(context, pass, choices); };
    if constexpr (sizeof(T) == 2) {
      run(Tiles<Tile256x128, Tile128x128, Tile256x64, Tile128x64, Tile64x64, Tile128x32>{});
    } else if constexpr (std::is_same_v<Cores, TensorCores<float>>) {
      run(Tiles<Tile128x128, RoomyTile128x64, Tile64x64, Tile128x32>{});
    } else if constexpr (std::is_same_v<Cores, PlainCores<float>>) {
      run(Tiles<Tiling<128, 64, 64, 64, 32, 3, 2>, Tile128x32>{});
    } else {
      run(Tiles<DoubleTile>{});
    }
  });
}

}  // namespace torchragged::conv
