// Chooses a tile. The costs only rank shapes: they are reasoned, not fitted to timings.
#pragma once

#include <array>

#include "cuda/conv/tile.cuh"

namespace torchragged::conv {

template <class... Tilings>
struct Tiles {};

struct Candidate {
  int rows, columns, shared_bytes;
  int resident;  // The blocks that fit one of this card's multiprocessors.
};

// `copies` independent products of [rows, depth] by [depth, columns].
struct Product {
  int64_t rows, columns, depth, copies;

  int64_t blocks(const Candidate& tile) const {
    return ceil_div<int64_t>(rows, tile.rows) * ceil_div<int64_t>(columns, tile.columns) * copies;
  }
};

// The busiest multiprocessor's work. Moving an operand's element counts as 48 multiplications, and
// starting and ending a block as 256 more elements of depth, or 64 if another block hides them.
inline double tile_cost(const Card& card, const Product& product, const Candidate& tile) {
  const double rounds = ceil_div<int64_t>(product.blocks(tile), card.multiprocessors);
  const double step = tile.rows * tile.columns + 48 * (tile.rows + tile.columns);
  return rounds * step * (product.depth + (tile.resident == 1 ? 256 : 64));
}

// Calls run(Tiling{}, candidate) for the tile of least cost(candidate) that fits the card.
// `option` may name one instead, as 1000 * rows + columns.
template <class... Tilings, class SharedBytes, class Cost, class Run>
void with_best_tile(Tiles<Tilings...>, const Context& context, const Card& card, const char* option,
                    const SharedBytes& shared_bytes, const Cost& cost, const Run& run) {
  const int64_t wanted = context.option(option);
  std::array tiles{
      Candidate{Tilings::kRows, Tilings::kColumns, shared_bytes(Tilings{}), Tilings::kResident}...};
  const Candidate* best = nullptr;
  for (Candidate& tile : tiles) {
    tile.resident = std::min(tile.resident, card.shared_bytes / tile.shared_bytes);
    if (tile.resident == 0 || (wanted != 0 && wanted != 1000 * tile.rows + tile.columns)) continue;
    if (best == nullptr || cost(tile) < cost(*best)) best = &tile;
  }
  check(best != nullptr, "torchragged has no tile for this layer and card with ", option, "=",
        wanted);
  const Candidate* next = tiles.data();
  ((next++ == best ? run(Tilings{}, *best) : void()), ...);
}

}  // namespace torchragged::conv
