// A row of a few classes fills no vector. So a block of rows is turned to have a line for each
// class, and every row goes through the same instructions wherever it lies.
#pragma once

#include <algorithm>

#include "common/activation.h"
#include "common/narrow_softmax.h"
#include "cpu/simd.h"
#include "cpu/spans.h"

namespace torchragged::turned {

constexpr int kRows = 64, kWidth = kLanes<float>, kLines = NarrowSoftmax::kMostChannels + 1;
using Block = float[kLines][kRows];

// Of a number that is at least 1, or NaN. A call into libm would not vectorise.
TR_HD float logarithm(float x) {
  const int32_t bits = bit_cast<int32_t>(x);
  const int32_t exponent = (bits - bit_cast<int32_t>(0.70710678f)) >> 23;
  const float near_one = bit_cast<float>(bits - (exponent << 23));
  const float s = (near_one - 1) / (near_one + 1), z = s * s;
  const float series = 1 + z * (1 / 3.f + z * (1 / 5.f + z * (1 / 7.f + z * (1 / 9.f))));
  return std::isnan(x) ? x : static_cast<float>(exponent) * 0.69314718f + 2 * s * series;
}

// With a constant number of channels, the loop becomes vector shuffles.
template <int kChannels, bool kInward, class Pointer>
void turn_few(Pointer __restrict rows, Block& block) {
  for (int row = 0; row < kRows; ++row) {
    for (int channel = 0; channel < kChannels; ++channel) {
      if constexpr (kInward) {
        block[channel][row] = rows[row * kChannels + channel];
      } else {
        rows[row * kChannels + channel] = block[channel][row];
      }
    }
  }
}

// Rows that are shorter than a vector reach into the next ones, and so past the last.
template <bool kInward, class Pointer>
void turn_squares(Pointer rows, int64_t channels, Block& block) {
  for (int64_t top = 0; top < kRows; top += kWidth) {
    for (int64_t next = 0; next < channels; next += kWidth) {
      const int64_t left = std::max<int64_t>(std::min(next, channels - kWidth), 0);
      Pointer corner = rows + top * channels + left;
      Vector<float> square[kWidth];
      TR_UNROLL for (int line = 0; line < kWidth; ++line) {
        square[line] = load<float>(kInward ? corner + line * channels : &block[left + line][top]);
      }
      transpose<float>(square);
      TR_UNROLL for (int line = 0; line < kWidth; ++line) {
        if constexpr (kInward) {
          store(&block[left + line][top], square[line]);
        } else {
          store(corner + line * channels, square[line]);
        }
      }
    }
  }
}

template <bool kInward, class Pointer>
void turn(Pointer rows, int64_t channels, Block& block) {
  if (channels == 1) return turn_few<1, kInward>(rows, block);
  if (channels == 2) return turn_few<2, kInward>(rows, block);
  if (channels == 3) return turn_few<3, kInward>(rows, block);
  if (channels == 4) return turn_few<4, kInward>(rows, block);
  turn_squares<kInward>(rows, channels, block);
}

template <class Body>
TR_HD void for_each(int channels, const Body& body) {
  for (int channel = 0; channel < channels; ++channel) {
    for (int row = 0; row < kRows; ++row) body(channel, row);
  }
}

// A thread's rows [begin, end), a block at a time.
class Blocks {
 public:
  Blocks(int64_t begin, int64_t end, int64_t channels)
      : row_(begin), end_(end), channels_(channels) {}

  bool done() const { return row_ >= end_; }
  void advance() { row_ += kRows; }
  int64_t row() const { return row_; }
  int64_t count() const { return std::min<int64_t>(end_ - row_, kRows); }

  void read(const float* rows, Block& block) {
    rows += row_ * channels_;
    const int64_t bytes = kRows * channels_ * int64_t{sizeof(float)};
    prefetch(rows, std::max(bytes, kPrefetchBytes), bytes);
    if (!has_room()) std::copy_n(rows, count() * channels_, spare_);
    turn<true>(has_room() ? rows : spare_, channels_, block);
  }

  void write(Block& block, float* rows) {
    rows += row_ * channels_;
    turn<false>(has_room() ? rows : spare_, channels_, block);
    if (!has_room()) std::copy_n(spare_, count() * channels_, rows);
  }

 private:
  bool has_room() const { return row_ + kRows + kWidth <= end_; }

  int64_t row_, end_, channels_;
  float spare_[kLines * kRows + kWidth] = {};  // For the last rows, which have no room after them.
};

}  // namespace torchragged::turned
