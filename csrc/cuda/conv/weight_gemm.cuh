// The weight gradient as an implicit matrix product: rows are one group's output channels, columns
// are taps and input channels, and the sum runs over output pixels, which are split between blocks.
#pragma once

#include "cuda/conv/choice.h"
#include "cuda/conv/math.cuh"
#include "cuda/conv/passes.h"

namespace torchragged::conv {

struct WeightGemm {
  Gather gather;
  Pixels output_grad;
  void* partials;  // [split][group][row][column].
  int rows, columns, groups;
  int split_pixels;
};

// The right operand: fixed taps, moving pixels. Every few steps each thread works out one of the
// coming pixels' windows, into one half of a ring that the main loop's barriers then publish.
template <bool kVolume, class Layout, class Unit, class Tile>
struct PixelLoader {
  using Mine = Share<Layout, Unit, Tile::kThreads>;
  static constexpr int kHalf = Tile::kThreads, kDepth = Layout::kRows;
  static_assert(kHalf / kDepth >= Tile::kStages - 1, "no barrier separates the first steps");
  RowTable<kVolume, 2 * kHalf> ring;
  int first, end;
  int done = 0, image = 0;
  Tap taps[Layout::kPanels];

  TR_DEVICE PixelLoader(const Gather& gather, Shared<Reach> table, int group, int column,
                        int first_pixel, int end_pixel)
      : ring{table}, first(first_pixel), end(end_pixel) {
#pragma unroll
    for (int panel = 0; panel < Layout::kPanels; ++panel) {
      const int index = column + panel * Mine::kPanelElements + Mine::element();
      const Cursor cursor = Cursor::at<kVolume>(index, gather.y.window.kernel,
                                                gather.x.window.kernel, gather.channels);
      taps[panel] = gather.tap<typename Unit::Element>(cursor, group);
    }
    refill(gather);
    sync_block();
  }

  TR_DEVICE void refill(const Gather& gather) {
    const int pixel = first + done + threadIdx.x;
    Row reach = Row::none();
    if (pixel < end) {
      image = seek(gather.cells, image, pixel);
      reach = gather.reach<kVolume, false>(image, pixel, gather.phase<kVolume, false>(0));
    }
    ring.store((done & kHalf) + threadIdx.x, reach);
  }

  TR_DEVICE void fetch(const Gather& gather, int base) {
#pragma unroll
    for (int i = 0; i < Mine::kRows; ++i) {
      const Row reach = ring.load((done & (2 * kHalf - 1)) + Mine::row() + i);
#pragma unroll
      for (int panel = 0; panel < Layout::kPanels; ++panel) {
        Unit::copy(base + Mine::offset(i, panel), gather.address<kVolume>(reach, taps[panel]),
                   Gather::inside<kVolume>(reach, taps[panel]));
      }
    }
    done += kDepth;
  }

  // Apart from `fetch`, so that no branch divides the copies from the products around them.
  TR_DEVICE void prepare(const Gather& gather) {
    if ((done & (kHalf - 1)) == 0) refill(gather);
  }
};

enum class Input { kImages, kStem, kVolumes };

template <Input kInput, class Cores, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident)
    weight_gemm(const __grid_constant__ WeightGemm p) {
  using T = typename Cores::Element;
  using A = Accumulator<T>;
  constexpr int kDepth = Tile::kDepthBytes / sizeof(T);
  using Left = Operand<T, Tile::kRows, kDepth, false>;
  using Right = Operand<T, Tile::kColumns, kDepth, false>;
  using Mine = Share<Left, Unit<T, false>, Tile::kThreads>;

  const unsigned across = ceil_div(p.columns, Tile::kColumns), down = ceil_div(p.rows, Tile::kRows);
  const int first_column = blockIdx.x % across * Tile::kColumns;
  const int first_row = blockIdx.x / across % down * Tile::kRows;
  const int group = blockIdx.x / across / down;
  const int first = blockIdx.y * p.split_pixels;
  const int pixels = min(p.split_pixels, p.gather.cells.pixels - first);

  PixelLoader<kInput == Input::kVolumes, Right, Unit<T, kInput == Input::kStem>, Tile> right(
      p.gather, {Tile::kStages * Tile::kStageBytes}, group, first_column, first, first + pixels);
  const int64_t pitch = int64_t{p.groups} * p.output_grad.channels * sizeof(T);
  const int channel = first_row + Mine::element();
  uintptr_t left = p.output_grad.data + (first + Mine::row()) * pitch +
                   (int64_t{group} * p.output_grad.channels + channel) * sizeof(T);

  Sums<A, Tile> sums;
  const auto fetch = [&](int stage) {
    Mine::copy(stage, left, pitch, pixels - right.done - Mine::row(), p.rows - channel);
    left += kDepth * pitch;
    right.fetch(p.gather, stage + Left::kBytes);
  };
  accumulate<Left, Right>(Cores{}, sums, ceil_div(pixels, kDepth), fetch,
                          [&] { right.prepare(p.gather); });

  const int row = first_row + sums.row(), column = first_column + sums.column();
  const int rows_left = p.rows - row, columns_left = p.columns - column;
  const int64_t corner =
      ((int64_t{blockIdx.y} * p.groups + group) * p.rows + row) * p.columns + column;
  sums.for_each_pair([&](int below, int beside, Pack<A, 2> pair) {
    A* line = static_cast<A*>(p.partials) + corner + int64_t{below} * p.columns;
    if (below < rows_left && beside < columns_left) store_pack(line + beside, pair);
  });
}

// The splits that fill whole waves of `slots` blocks best. Writing and merging a tile's partial
// sums counts as 512 more pixels.
inline int choose_splits(int64_t tiles, int64_t slots, int64_t pixels) {
  const auto cost = [&](int64_t splits) {
    return ceil_div(tiles * splits, slots) * (ceil_div(pixels, splits) + 512);
  };
  int64_t best = 1;
  for (int waves = 1; waves <= 4; ++waves) {
    const int64_t splits =
        std::clamp<int64_t>(waves * slots / tiles, 1, ceil_div<int64_t>(pixels, 128));
    if (cost(splits) < cost(best)) best = splits;
  }
  return static_cast<int>(best);
}

template <Input kInput, class Cores, class Choices>
void run_weight_gemm(Context& context, const ConvWeightGrad& grad, Choices choices) {
  using T = typename Cores::Element;
  const ConvLayer& layer = grad.layer;
  const int pixels = layer.target.pixels;
  WeightGemm p{};
  p.gather =
      make_gather(context, layer, false, grad.input, Unit<T, kInput == Input::kStem>::kElements);
  p.output_grad =
      align_pixels(context, layer, grad.output_grad, pixels, layer.out_channels, kPackSize<T>);
  p.rows = layer.out_channels / layer.groups;
  p.columns = tap_count(layer) * p.gather.channels.divisor;
  p.groups = layer.groups;

  const Card card = current_card(context);
  const Product whole{p.rows, p.columns, pixels, p.groups};
  const auto shared_bytes = []<class Tile>(Tile) {
    return Tile::kStages * Tile::kStageBytes +
           RowTable<kInput == Input::kVolumes, 2 * Tile::kThreads>::kBytes;
  };
  const auto splits_for = [&](const Candidate& tile) {
    return choose_splits(whole.blocks(tile), int64_t{card.multiprocessors} * tile.resident, pixels);
  };
  const auto cost = [&](const Candidate& tile) {
    const int64_t splits = splits_for(tile);
    return tile_cost(card, {p.rows, p.columns, pixels / splits, p.groups * splits}, tile);
  };
  with_best_tile(
      choices, context, card, "cuda_weight_tile", shared_bytes, cost,
      [&]<class Tile>(Tile, const Candidate& tile) {
        constexpr int kDepth = Tile::kDepthBytes / sizeof(T);
        p.split_pixels = ceil_div(ceil_div(pixels, splits_for(tile)), kDepth) * kDepth;
        const int splits = (pixels - 1) / p.split_pixels + 1;
        p.partials =
            context.scratch<Accumulator<T>>(int64_t{splits} * layer.out_channels * p.columns);
        launch<weight_gemm<kInput, Cores, Tile>>(
            context, {{whole.blocks(tile), splits}, Tile::kThreads, tile.shared_bytes}, p);
        merge_weight_grad(context, grad, p.partials, splits, p.gather.channels.divisor);
      });
}

}  // namespace torchragged::conv
