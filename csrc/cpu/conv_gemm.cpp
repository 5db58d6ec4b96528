#include "cpu/conv_gemm.h"

namespace torchragged::conv {
namespace {

// As many sums as fit beside one row of the panel, with a general register left for each row.
constexpr int tile_height(int vectors) { return std::min(8, kVectorRegisters * 3 / 4 / vectors); }

template <class A, int kRows, int kVectors>
struct Tile {
  Vector<A> sums[kRows][kVectors];

  template <class Factor>
  TR_HD void add_outer_product(const Factor& factor, const A* panel) {
    Vector<A> right[kVectors];
    TR_UNROLL for (int v = 0; v < kVectors; ++v) right[v] = load(panel + v * kLanes<A>);
    TR_UNROLL for (int row = 0; row < kRows; ++row) {
      const A left = factor(row);
      TR_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += left * right[v];
    }
  }
};

template <class A, int kVectors>
void multiply_rows(const RowProduct<A>& p) {
  constexpr int kRows = tile_height(kVectors), kWidth = kVectors * kLanes<A>;
  static_assert(kRowUnit % kRows == 0);
  for (int64_t first = 0; first < p.count; first += kRows) {
    Tile<A, kRows, kVectors> tile;
    TR_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vector<A> bias = load(p.bias + v * kLanes<A>);
      TR_UNROLL for (int row = 0; row < kRows; ++row) tile.sums[row][v] = bias;
    }
    const A* panel = p.panel;
    for (int64_t segment = 0; segment < p.segments; ++segment) {
      const A* const* rows = p.rows + segment * p.pitch + first;
      for (int64_t k = p.row_offset; k < p.row_offset + p.depth; ++k, panel += kWidth) {
        tile.add_outer_product([&](int row) { return rows[row][k]; }, panel);
      }
    }
    TR_UNROLL for (int row = 0; row < kRows; ++row) {
      A* output = p.outputs[first + row] + p.output_offset;
      TR_UNROLL for (int v = 0; v < kVectors; ++v) store(output + v * kLanes<A>, tile.sums[row][v]);
    }
  }
}

// Takes tiles of kRows from `first` on, and leaves the rest to lower ones.
template <class A, int kVectors, int kRows = tile_height(kVectors)>
void multiply_columns(const ColumnProduct<A>& p, int64_t first = 0) {
  for (; first + kRows <= p.depth; first += kRows) {
    Tile<A, kRows, kVectors> tile{};
    for (int64_t index = 0; index < p.count; ++index) {
      const A* left = p.rows[index] + first;
      tile.add_outer_product([&](int row) { return left[row]; },
                             p.panel + index * kVectors * kLanes<A>);
    }
    TR_UNROLL for (int row = 0; row < kRows; ++row) {
      TR_UNROLL for (int v = 0; v < kVectors; ++v) {
        A* output = p.output + (first + row) * p.output_pitch + v * kLanes<A>;
        store(output, load(output) + tile.sums[row][v]);
      }
    }
  }
  if constexpr (kRows > 1) multiply_columns<A, kVectors, kRows - 1>(p, first);
}

template <class A, int kVectors = kMaxPanelVectors, class Body>
TR_HD void with_vectors(int64_t width, const Body& body) {
  if (width == int64_t{kVectors} * kLanes<A>) return body(std::integral_constant<int, kVectors>{});
  if constexpr (kVectors > 1) with_vectors<A, kVectors - 1>(width, body);
}

}  // namespace

template <class A>
void multiply(const RowProduct<A>& product) {
  with_vectors<A>(product.width, [&](auto vectors) { multiply_rows<A, vectors()>(product); });
}

template <class A>
void multiply(const ColumnProduct<A>& product) {
  with_vectors<A>(product.width, [&](auto vectors) { multiply_columns<A, vectors()>(product); });
}

template void multiply(const RowProduct<float>&);
template void multiply(const RowProduct<double>&);
template void multiply(const ColumnProduct<float>&);
template void multiply(const ColumnProduct<double>&);

}  // namespace torchragged::conv
