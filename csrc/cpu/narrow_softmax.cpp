// A row of a few classes fills no vector. So a block of rows is turned to have a line for each
// class, and every row goes through the same instructions wherever it lies.
#include "common/narrow_softmax.h"

#include <algorithm>

#include "common/activation.h"
#include "cpu/simd.h"
#include "cpu/spans.h"

namespace torchragged {
namespace {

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

void forward(Block& x, int channels, bool logs) {
  float largest[kRows], sums[kRows] = {};
  std::copy_n(x[0], kRows, largest);
  for_each(channels, [&](int c, int r) { largest[r] = std::max(largest[r], x[c][r]); });
  if (logs) {
    for_each(channels, [&](int c, int r) { sums[r] += exponential(x[c][r] -= largest[r]); });
    for (float& sum : sums) sum = logarithm(sum);
    for_each(channels, [&](int c, int r) { x[c][r] -= sums[r]; });
  } else {
    for_each(channels, [&](int c, int r) {
      x[c][r] = exponential(x[c][r] - largest[r]);
      sums[r] += x[c][r];
    });
    for (float& sum : sums) sum = 1 / sum;
    for_each(channels, [&](int c, int r) { x[c][r] *= sums[r]; });
  }
}

// Leaves the input's gradient in y.
void backward(Block& __restrict y, const Block& __restrict grad, int channels, bool logs) {
  float sums[kRows] = {};
  if (logs) {
    for_each(channels, [&](int c, int r) { sums[r] += grad[c][r]; });
    for_each(channels,
             [&](int c, int r) { y[c][r] = grad[c][r] - exponential(y[c][r]) * sums[r]; });
  } else {
    for_each(channels, [&](int c, int r) { sums[r] += grad[c][r] * y[c][r]; });
    for_each(channels, [&](int c, int r) { y[c][r] *= grad[c][r] - sums[r]; });
  }
}

}  // namespace

TR_KERNEL(NarrowSoftmax) {
  context.parallel_for(p.rows, row_grain(p.channels), [&](int64_t begin, int64_t end) {
    alignas(64) Block values = {}, grads = {};
    float spare[kLines * kRows + kWidth] = {};  // For the last rows, which have no room after them.
    for (int64_t row = begin; row < end; row += kRows) {
      const int64_t start = row * p.channels;
      const int64_t count = std::min<int64_t>(end - row, kRows) * p.channels;
      const bool has_room = row + kRows + kWidth <= end;
      const auto read = [&](const float* rows, Block& block) {
        if (!has_room) std::copy_n(rows + start, count, spare);
        turn<true>(has_room ? rows + start : spare, p.channels, block);
      };
      read(p.input, values);
      if (p.grad) {
        read(p.grad, grads);
        backward(values, grads, p.channels, p.logarithm);
      } else {
        forward(values, p.channels, p.logarithm);
      }
      turn<false>(has_room ? p.output + start : spare, p.channels, values);
      if (!has_room) std::copy_n(spare, count, p.output + start);
    }
  });
}

}  // namespace torchragged
