#include "common/prelu.h"

#include <algorithm>
#include <vector>

#include "cpu/spans.h"

namespace torchragged {
namespace {

void leak(const float* x, const float* slopes, int64_t count, float* __restrict y) {
  for (int64_t index = 0; index < count; ++index) {
    const float leaked = slopes[index] * x[index];
    y[index] = x[index] > 0 ? x[index] : leaked;
  }
}

void leak_back(const float* x, const float* slopes, const float* grad, int64_t count,
               float* __restrict x_grad, float* __restrict sums) {
  for (int64_t index = 0; index < count; ++index) {
    const float leaked = slopes[index] * grad[index], share = x[index] * grad[index];
    x_grad[index] = x[index] > 0 ? grad[index] : leaked;
    sums[index] += x[index] > 0 ? 0 : share;
  }
}

}  // namespace

TR_KERNEL(Prelu) {
  const int64_t line = p.line_rows() * p.channels, chunk_size = p.chunk_rows() * p.channels;
  std::vector<float> slopes(line);
  for (int64_t index = 0; index < line; ++index) slopes[index] = p.slopes[index % p.channels];
  context.parallel_for(p.chunks(), row_grain(chunk_size), [&](int64_t first, int64_t last) {
    std::vector<float> sums;
    for (int64_t chunk = first; chunk < last; ++chunk) {
      const int64_t end = std::min((chunk + 1) * chunk_size, p.rows * p.channels);
      sums.assign(p.grad ? line : 0, 0);
      for (int64_t at = chunk * chunk_size; at < end; at += line) {
        const int64_t count = std::min(line, end - at);
        if (p.grad) {
          leak_back(p.input + at, slopes.data(), p.grad + at, count, p.output + at, sums.data());
        } else {
          leak(p.input + at, slopes.data(), count, p.output + at);
        }
      }
      for (int64_t channel = 0; p.grad && channel < p.channels; ++channel) {
        double total = 0;
        for (int64_t index = channel; index < line; index += p.channels) total += sums[index];
        p.shares[chunk * p.channels + channel] = total;
      }
    }
  });
}

}  // namespace torchragged
