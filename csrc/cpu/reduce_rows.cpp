#include "common/rows.h"
#include "cpu/turned_rows.h"

namespace torchragged {
namespace {

using namespace turned;
using Line = float[kRows];
using Places = int32_t[kRows];

// The first NaN, or else the first of the largest of x * sign.
void find_extreme(const Block& __restrict x, int channels, float sign, Line& __restrict found,
                  Places& __restrict places) {
  std::copy_n(x[0], kRows, found);
  std::fill_n(places, kRows, 0);
  for_each(channels, [&](int c, int r) {
    const bool replaces = !(x[c][r] * sign <= found[r] * sign) && !std::isnan(found[r]);
    places[r] = replaces ? c : places[r];
    found[r] = replaces ? x[c][r] : found[r];
  });
}

void reduce(const Block& __restrict x, int channels, RowReduction reduction, Line& __restrict y,
            Places& __restrict places) {
  std::fill_n(y, kRows, reduction == RowReduction::kProd ? 1 : 0);
  switch (reduction) {
    case RowReduction::kSum:
    case RowReduction::kMean:
      for_each(channels, [&](int c, int r) { y[r] += x[c][r]; });
      if (reduction == RowReduction::kMean) {
        for (float& sum : y) sum /= static_cast<float>(channels);
      }
      return;
    case RowReduction::kProd:
      return for_each(channels, [&](int c, int r) { y[r] *= x[c][r]; });
    case RowReduction::kNorm:
      for_each(channels, [&](int c, int r) { y[r] += x[c][r] * x[c][r]; });
      for (float& sum : y) sum = std::sqrt(sum);
      return;
    default:
      find_extreme(x, channels, reduction == RowReduction::kMin ? -1 : 1, y, places);
  }
  if (reduction != RowReduction::kLogSumExp) return;
  Line sums = {};
  for_each(channels, [&](int c, int r) { sums[r] += exponential(x[c][r] - y[r]); });
  for (int r = 0; r < kRows; ++r) {
    const float finite = y[r] + logarithm(sums[r]);
    y[r] = std::fabs(y[r]) == INFINITY ? y[r] : finite;
  }
}

// torch's formulas, for the sake of their NaNs. Leaves the input's gradient in x.
void reduce_back(Block& __restrict x, int channels, RowReduction reduction,
                 const Line& __restrict y, Line& __restrict grad) {
  if (reduction == RowReduction::kProd) {  // Of the others, which a division would lose at a zero.
    Block before;
    std::fill_n(before[0], kRows, 1);
    for_each(channels - 1, [&](int c, int r) { before[c + 1][r] = before[c][r] * x[c][r]; });
    for_each(channels, [&](int back, int r) {
      const int c = channels - 1 - back;
      const float own = x[c][r];
      x[c][r] = grad[r] * before[c][r];
      grad[r] *= own;
    });
  } else if (reduction == RowReduction::kLogSumExp) {
    for_each(channels, [&](int c, int r) { x[c][r] = grad[r] * exponential(x[c][r] - y[r]); });
  } else if (reduction == RowReduction::kNorm) {
    for_each(channels, [&](int c, int r) {
      const float share = x[c][r] / y[r];
      x[c][r] = grad[r] * (y[r] == 0 ? 0 : share);
    });
  } else {
    Line ties = {};
    for_each(channels, [&](int c, int r) { ties[r] += x[c][r] = x[c][r] == y[r] ? 1 : 0; });
    for (int r = 0; r < kRows; ++r) grad[r] /= ties[r];
    for_each(channels, [&](int c, int r) { x[c][r] *= grad[r]; });
  }
}

}  // namespace

TR_KERNEL(ReduceRows) {
  context.parallel_for(p.rows, row_grain(p.channels), [&](int64_t begin, int64_t end) {
    alignas(64) Block values = {};
    alignas(64) Line results, grads = {};
    alignas(64) Places places = {};
    for (Blocks blocks(begin, end, p.channels); !blocks.done(); blocks.advance()) {
      const int64_t row = blocks.row(), count = blocks.count();
      blocks.read(p.input, values);
      reduce(values, p.channels, p.reduction, results, places);
      if (p.grad) {
        std::copy_n(p.grad + row, count, grads);
        reduce_back(values, p.channels, p.reduction, results, grads);
        blocks.write(values, p.output);
      } else if (count == kRows) {
        std::copy_n(results, kRows, p.output + row);
      } else {
        std::copy_n(results, count, p.output + row);
      }
      if (p.indices) std::copy_n(places, count, p.indices + row);
    }
  });
}

}  // namespace torchragged
