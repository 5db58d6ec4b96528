#include "common/narrow_softmax.h"

#include "cpu/turned_rows.h"

namespace torchragged {
namespace {

using namespace turned;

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
    for (Blocks blocks(begin, end, p.channels); !blocks.done(); blocks.advance()) {
      blocks.read(p.input, values);
      if (p.grad) {
        blocks.read(p.grad, grads);
        backward(values, grads, p.channels, p.logarithm);
      } else {
        forward(values, p.channels, p.logarithm);
      }
      blocks.write(values, p.output);
    }
  });
}

}  // namespace torchragged
