#include "cpu/conv/gemm.h"

#include "cpu/conv/pairs.h"

namespace torchragged::conv {
namespace {

template <class A, int kRows, int kVectors, bool kPairs>
struct Tile {
  Vector<A> sums[kRows][kVectors];

  template <class Factor>
  TR_HD void add_outer_product(const Factor& factor, const A* panel) {
    Vector<A> right[kVectors];
    TR_UNROLL for (int v = 0; v < kVectors; ++v) right[v] = load(panel + v * kLanes<A>);
    TR_UNROLL for (int row = 0; row < kRows; ++row) {
      const A left = factor(row);
      TR_UNROLL for (int v = 0; v < kVectors; ++v) {
        if constexpr (kPairs) {
          sums[row][v] = add_pair_products(sums[row][v], left, right[v]);
        } else {
          sums[row][v] += left * right[v];
        }
      }
    }
  }
};

template <class A, int kVectors, bool kFetchesPanel, bool kPairs = false>
void multiply_rows(const RowProduct<A>& p) {
  constexpr int kRows = tile_height(kVectors), kWidth = kVectors * kLanes<A>;
  static_assert(kRowUnit % kRows == 0);
  constexpr int64_t kBytes = kWidth * sizeof(A);
  // All of a tile's outputs at once would be more fetches than a core can have under way.
  const int64_t steps_for_a_row = ceil_div<int64_t>(p.depth, kRows);
  const int64_t tiles = std::max<int64_t>(ceil_div<int64_t>(p.count, kRows), 1);
  Stream next_panel(p.next_panel, kFetchesPanel ? std::min<int64_t>(kBytes / tiles, 64) : 0);
  for (int64_t first = 0; first < p.count; first += kRows) {
    Tile<A, kRows, kVectors, kPairs> tile;
    TR_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vector<A> bias = load(p.bias + v * kLanes<A>);
      TR_UNROLL for (int row = 0; row < kRows; ++row) tile.sums[row][v] = bias;
    }
    int fetched = p.cold_outputs ? 0 : kRows;
    const A* panel = p.panel;
    for (int64_t segment = 0; segment < p.segments; ++segment) {
      const A* const* rows = p.rows + segment * p.pitch + first;
      // The next tile's rows mostly follow this one's.
      Stream ahead(rows[kRows - 1] + p.row_offset + p.depth, kRows * sizeof(A));
      const int64_t end = p.row_offset + p.depth - (segment + 1 == p.segments ? p.missing : 0);
      for (int64_t k = p.row_offset; k < end;) {
        int64_t stop = end;
        if (fetched < kRows) {
          const A* output = p.outputs[first + fetched++] + p.output_offset;
          TR_UNROLL for (int64_t byte = 0; byte < kBytes; byte += 64) {
            prefetch(output, byte);
            Stream::fetch(reinterpret_cast<uintptr_t>(output) + p.to_residual + byte);
          }
          stop = std::min(end, k + steps_for_a_row);
        }
        for (; k < stop; ++k, panel += kWidth) {
          ahead.advance();
          if constexpr (kFetchesPanel) next_panel.advance();
          tile.add_outer_product([&](int row) { return rows[row][k]; }, panel);
        }
      }
    }
    // So shallow a product waits for its stores, so fetch the lines of the next panel's.
    for (int row = 0; p.segments * p.depth <= 16 && row < kRows; ++row) {
      prefetch(p.outputs[first + row] + p.output_offset, kBytes);
    }
    constexpr int kLast = kWidth - kLanes<A>;
    TR_UNROLL for (int row = 0; row < kRows; ++row) {
      A* output = p.outputs[first + row] + p.output_offset;

      TR_UNROLL for (int v = 0; v < kVectors - 1; ++v)
          store(output + v * kLanes<A>, tile.sums[row][v]);
      if (p.used == kWidth) [[likely]] {
        store(output + kLast, tile.sums[row][kVectors - 1]);
      } else {
        store_first(output + kLast, tile.sums[row][kVectors - 1], p.used - kLast);
      }
    }
  }
}

template <class A, int kColumns>
void multiply_along_depth(const RowProduct<A>& p) {
  constexpr int kRows = std::min(8, 12 / kColumns);
  static_assert(kRowUnit % kRows == 0);
  const int64_t column_pitch = p.segments * p.depth;
  for (int64_t first = 0; first < p.count; first += kRows) {
    Vector<A> sums[kRows][kColumns] = {};
    const A* panel = p.panel;
    for (int64_t segment = 0; segment < p.segments; ++segment) {
      const A* const* rows = p.rows + segment * p.pitch + first;
      for (int64_t k = p.row_offset; k < p.row_offset + p.depth;
           k += kLanes<A>, panel += kLanes<A>) {
        TR_UNROLL for (int row = 0; row < kRows; ++row) {
          const Vector<A> left = load(rows[row] + k);
          TR_UNROLL for (int column = 0; column < kColumns; ++column) {
            sums[row][column] += left * load(panel + column * column_pitch);
          }
        }
      }
    }
    TR_UNROLL for (int row = 0; row < kRows; ++row) {
      A* output = p.outputs[first + row] + p.output_offset;
      TR_UNROLL for (int column = 0; column < kColumns; ++column) {
        output[column] = p.bias[column] + sum_lanes<A, kLanes<A>>(sums[row][column]);
      }
    }
  }
}

// Here a row needs no register for its address, so a lone vector's tile can be taller.
constexpr int column_tile_height(int vectors) {
  return vectors == 1 && kVectorBytes == 64 ? 16 : tile_height(vectors);
}

// Takes tiles of kRows from `first` on, and leaves the rest to lower ones.
template <class A, int kVectors, bool kPairs = false, int kRows = column_tile_height(kVectors)>
void multiply_columns(const ColumnProduct<A>& p, int64_t first = 0) {
  const bool skipped = kRows > tile_height(kVectors) && p.prefetch;  // It would fetch too little.
  for (; !skipped && first + kRows <= p.depth; first += kRows) {
    Tile<A, kRows, kVectors, kPairs> tile{};
    const auto add_row = [&](int64_t index) __attribute__((always_inline)) {
      const A* left = p.rows[index] + (p.row_offset + first);
      tile.add_outer_product([&](int row) { return left[row]; },
                             p.panel + index * kVectors * kLanes<A>);
    };
    if (kRows == tile_height(kVectors) && p.prefetch) {
      Prefetch ahead = *p.prefetch;
      for (int64_t index = 0; index < p.count; ++index) {
        ahead.rows.advance();
        ahead.panel.advance();
        add_row(index);
      }
      *p.prefetch = ahead;
    } else {
      for (int64_t index = 0; index < p.count; ++index) add_row(index);
    }
    TR_UNROLL for (int row = 0; row < kRows; ++row) {
      TR_UNROLL for (int v = 0; v < kVectors; ++v) {
        A* output = p.output + (first + row) * p.output_pitch + v * kLanes<A>;
        store(output, load(output) + tile.sums[row][v]);
      }
    }
  }
  constexpr int kLower =
      std::is_same_v<A, float> ? std::min(kRows - 1, kRows > 8 ? 8 : 4) : 1;  // For a short build.
  if constexpr (kRows > 1) multiply_columns<A, kVectors, kPairs, kLower>(p, first);
}

// Calls body(constant) for a value from 1 to kMost.
template <int kMost, class Body>
TR_HD void with_constant(int64_t value, const Body& body) {
  if (value == kMost) return body(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) with_constant<kMost - 1>(value, body);
}

}  // namespace

template <class A>
void multiply(const RowProduct<A>& product) {
  // Tiles of narrower vectors have fewer products to hide another fetch behind.
  if constexpr (std::is_same_v<A, float> && kVectorBytes == 64) {
    if (product.next_panel && product.width == kPanelWidth<A>)
      return multiply_rows<A, kPanelVectors, true>(product);
  }
  with_constant<kMaxPanelVectors>(product.width / kLanes<A>, [&](auto vectors) {
    if constexpr (kMayBePairs<A>) {
      if (product.pairs) return multiply_rows<A, vectors(), false, true>(product);
    }
    multiply_rows<A, vectors(), false>(product);
  });
}

template <class A>
void multiply_dots(const RowProduct<A>& product) {
  with_constant<kMaxDotColumns>(product.used,
                                [&](auto columns) { multiply_along_depth<A, columns()>(product); });
}

template <class A>
void multiply(const ColumnProduct<A>& product) {
  with_constant<kMaxPanelVectors>(product.width / kLanes<A>, [&](auto vectors) {
    if constexpr (kMayBePairs<A>) {
      if (product.pairs) return multiply_columns<A, vectors(), true>(product);
    }
    multiply_columns<A, vectors()>(product);
  });
}

template void multiply(const RowProduct<float>&);
template void multiply(const RowProduct<double>&);
template void multiply_dots(const RowProduct<float>&);
template void multiply_dots(const RowProduct<double>&);
template void multiply(const ColumnProduct<float>&);
template void multiply(const ColumnProduct<double>&);

}  // namespace torchragged::conv
