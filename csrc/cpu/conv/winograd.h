// Winograd's F(4x4, 3x3): a 4x4 tile of outputs from 36 products in place of 144.
//
// With the transforms B, G and A below, a tile is A'[(G w G') * (B' x B)]A. Summed over channels,
// each of the 36 positions is a matrix product whose rows are tiles, of whichever images. In a
// volume, the taps along z are summed in that product too.
#pragma once

#include <array>

#include "cpu/conv/gemm.h"
#include "cpu/conv/jobs.h"

namespace torchragged::conv::winograd {

constexpr int kOutputSide = 4, kInputSide = 6, kKernelSide = 3;
constexpr int kOutputs = 16, kPositions = 36, kTaps = 9;
constexpr int kMaxDepthTaps = 3;
constexpr int kWidth = kLanes<float>;

using Floats = Vector<float>;
template <int kCount>
using Line = std::array<Floats, kCount>;

// The polynomials are evaluated at 0, ±a, ±b and infinity. These points lose about a third as
// much to rounding as the usual ±1 and ±2. The formulas rely on a * b = 1.
constexpr float kA = 2 / 3., kA2 = 4 / 9., kA3 = 8 / 27., kB = 1.5, kB2 = 2.25, kB3 = 3.375;
constexpr float kScaleA = 1 / (2 * (4 / 9.) * (4 / 9. - 2.25));
constexpr float kScaleB = 1 / (2 * 2.25 * (2.25 - 4 / 9.));

// B'
TR_HD Line<6> spread_input(const Line<6>& x) {
  const Floats even_a = x[4] - kB2 * x[2], odd_a = x[3] - kB2 * x[1];
  const Floats even_b = x[4] - kA2 * x[2], odd_b = x[3] - kA2 * x[1];
  return {x[0] + even_a - kA2 * x[2], even_a + kA * odd_a, even_a - kA * odd_a,
          even_b + kB * odd_b,        even_b - kB * odd_b, x[5] - kA2 * odd_a - kB2 * x[3]};
}

// G
TR_HD Line<6> spread_weight(const Line<3>& w) {
  const Floats even_a = kScaleA * w[0] + kScaleA * kA2 * w[2], odd_a = kScaleA * kA * w[1];
  const Floats even_b = kScaleB * w[0] + kScaleB * kB2 * w[2], odd_b = kScaleB * kB * w[1];
  return {w[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, w[2]};
}

// A'
TR_HD Line<4> collect_output(const Line<6>& m) {
  const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  return {m[0] + even_a + even_b, kA * odd_a + kB * odd_b, kA2 * even_a + kB2 * even_b,
          m[5] + kA3 * odd_a + kB3 * odd_b};
}

// A
TR_HD Line<6> spread_output(const Line<4>& y) {
  const Floats even_a = y[0] + kA2 * y[2], odd_a = y[1] + kA2 * y[3];
  const Floats even_b = y[0] + kB2 * y[2], odd_b = y[1] + kB2 * y[3];
  return {y[0], even_a + kA * odd_a, even_a - kA * odd_a, even_b + kB * odd_b, even_b - kB * odd_b,
          y[3]};
}

// G'
TR_HD Line<3> collect_weight(const Line<6>& m) {
  const Floats even_a = kScaleA * (m[1] + m[2]), even_b = kScaleB * (m[3] + m[4]);
  return {m[0] + even_a + even_b, kScaleA * kA * (m[1] - m[2]) + kScaleB * kB * (m[3] - m[4]),
          m[5] + kA2 * even_a + kB2 * even_b};
}

// Applies a transform along both axes of the square that read(index) gives, row by row, and
// calls write(index, value) for the result.
template <int kFrom, int kTo, Line<kTo> kTransform(const Line<kFrom>&), class Read, class Write>
TR_HD void transform(const Read& read, const Write& write) {
  Line<kTo> columns[kFrom];
  TR_UNROLL for (int x = 0; x < kFrom; ++x) {
    Line<kFrom> column;
    TR_UNROLL for (int y = 0; y < kFrom; ++y) column[y] = read(y * kFrom + x);
    columns[x] = kTransform(column);
  }
  TR_UNROLL for (int y = 0; y < kTo; ++y) {
    Line<kFrom> row;
    TR_UNROLL for (int x = 0; x < kFrom; ++x) row[x] = columns[x][y];
    const Line<kTo> result = kTransform(row);
    TR_UNROLL for (int x = 0; x < kTo; ++x) write(y * kTo + x, result[x]);
  }
}

// A sum of values times zero, which stays zero until one of them is not finite.
class FiniteCheck {
 public:
  TR_HD void add(Floats values) { zeros_ += values * 0.f; }
  bool passed() const {
    bool finite = true;
    for (int lane = 0; lane < kWidth; ++lane) finite &= zeros_[lane] == 0;
    return finite;
  }

 private:
  Floats zeros_{};
};

// The first output of a tile. With dilation, its outputs lie that far apart.
struct Tile {
  int32_t image, z, y, x;
};

// Numbers the tiles of all images. z runs fastest, so that neighbours share transformed inputs.
class Tiling {
 public:
  // Whether the pass has the right form and enough channels.
  static bool fits(const Pass& pass);

  explicit Tiling(const Pass& pass);

  int64_t count() const { return firsts_.back(); }
  // Whether to take this path: the option "conv_winograd" decides if it is 1 or -1.
  bool pays(const Context& context) const;
  void list(int64_t begin, int64_t count, Tile* tiles) const;
  // The rows of the tile's outputs, with -1 for those past the image's edge.
  std::array<int32_t, kOutputs> pixels(const Tile& tile) const;

 private:
  const Pass& pass_;
  std::vector<int32_t> firsts_;  // Each image's first tile.
};

// Transforms some input channels of some tiles into 36 matrices of [tile][channel].
class InputTiles {
 public:
  InputTiles(const Pass& pass, int64_t capacity, int64_t channels, Arena& arena);

  void start();
  void fill(const Tile* tiles, int64_t count, int64_t channel, int64_t channels);
  // For each tap along z, `table_pitch()` pointers: each tile's row of the first matrix.
  const float* const* rows() const { return rows_; }
  int64_t table_pitch() const { return capacity_; }
  int64_t offset(int position) const { return position * pitch_; }

 private:
  void transform_slice(const Tile& tile, int64_t z, int64_t channel, int64_t channels,
                       float* target);

  const Pass& pass_;
  int64_t capacity_, row_pitch_, pitch_;
  float *matrices_, *zeros_, *copies_;
  const float** rows_;
};

}  // namespace torchragged::conv::winograd
