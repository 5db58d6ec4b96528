// An operand that broadcasts is spelled out for a few rows at a time, in the cache. The arithmetic
// is then one flat loop, however few the channels.
#include <functional>
#include <vector>

#include "common/rows.h"
#include "cpu/simd.h"
#include "cpu/spans.h"

namespace torchragged {
namespace {

constexpr int64_t kBlockElements = 1024, kWidth = kLanes<float>;

// With a constant number of channels, the loop becomes vector shuffles.
template <int kChannels>
void repeat_each(const float* __restrict values, int64_t rows, float* __restrict block) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int channel = 0; channel < kChannels; ++channel)
      block[row * kChannels + channel] = values[row];
  }
}

// May write up to a vector past the last row.
void spell_out(Strided<float> from, int64_t rows, int64_t channels, float* __restrict block) {
  if (from.column_stride == 0 && from.row_stride == 1) {
    if (channels == 2) return repeat_each<2>(from.data, rows, block);
    if (channels == 3) return repeat_each<3>(from.data, rows, block);
    if (channels == 4) return repeat_each<4>(from.data, rows, block);
  }
  if (from.column_stride == 0 && channels > 1) {
    for (int64_t row = 0; row < rows; ++row) {
      // Subtracting 0 keeps the sign of a zero.
      const Vector<float> value = from.data[row * from.row_stride] - Vector<float>{};
      for (int64_t at = 0; at < channels; at += kWidth) store(block + row * channels + at, value);
    }
  } else if (from.column_stride == 1 && channels >= kWidth) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t next = 0; next < channels; next += kWidth) {
        const int64_t at = std::min(next, channels - kWidth);
        store(block + row * channels + at, load<float>(from.data + row * from.row_stride + at));
      }
    }
  } else {
    for (int64_t channel = 0; channel < channels; ++channel) {
      const float* column = from.data + channel * from.column_stride;
#pragma GCC unroll 4
      for (int64_t row = 0; row < rows; ++row)
        block[row * channels + channel] = column[row * from.row_stride];
    }
  }
}

class Operand {
 public:
  Operand(int64_t block_rows, int64_t channels)
      : channels_(channels), block_(block_rows * channels + kWidth) {}

  // These rows, contiguous.
  const float* read(Strided<float> from, int64_t row, int64_t rows) {
    from.data += row * from.row_stride;
    if (from.row_stride == channels_ && (from.column_stride == 1 || channels_ == 1))
      return from.data;
    if (from.data != held_ || rows > held_rows_) {
      spell_out(from, rows, channels_, block_.data());
      held_ = from.data;
      held_rows_ = rows;
    }
    return block_.data();
  }

 private:
  int64_t channels_, held_rows_ = 0;
  const float* held_ = nullptr;
  std::vector<float> block_;
};

// The output may be the first operand.
void combine(Operation operation, const float* a, const float* b, int64_t count, float* output) {
  const auto each = [&](auto function) {
    constexpr int64_t kRun = 64, kBytes = sizeof(float);
    int64_t start = 0;
    for (; start + kRun <= count; start += kRun) {
      for (const float* stream : {a, b, static_cast<const float*>(output)})
        prefetch(stream, start * kBytes + kPrefetchBytes, kRun * kBytes);
#pragma GCC ivdep
      for (int64_t at = start; at < start + kRun; ++at) output[at] = function(a[at], b[at]);
    }
    for (int64_t at = start; at < count; ++at) output[at] = function(a[at], b[at]);
  };
  switch (operation) {
    case Operation::kAdd:
      return each(std::plus<>());
    case Operation::kSubtract:
      return each(std::minus<>());
    case Operation::kMultiply:
      return each(std::multiplies<>());
    case Operation::kDivide:
      return each(std::divides<>());
    default:
      return each([](float, float second) { return second; });
  }
}

}  // namespace

TR_KERNEL(Arithmetic) {
  // Whole vectors, unless a few rows already fill the block.
  const int64_t fitting = std::max<int64_t>(kBlockElements / p.channels, 1);
  const int64_t block_rows = fitting > kWidth ? fitting / kWidth * kWidth : fitting;
  context.parallel_for(p.rows, row_grain(p.channels), [&](int64_t begin, int64_t end) {
    Operand first(block_rows, p.channels), second(block_rows, p.channels);
    const auto run = [&](const Strided<float>& other, int64_t row, int64_t last) {
      for (; row < last; row += block_rows) {
        const int64_t rows = std::min(block_rows, last - row);
        const float* b = second.read(other, row, rows);
        const float* a = p.operation == Operation::kCopySecond ? b : first.read(p.first, row, rows);
        combine(p.operation, a, b, rows * p.channels, p.output + row * p.channels);
      }
    };
    if (!p.images) return run(p.second, begin, end);
    for_each_span(*p.images, begin, end, [&](int32_t image, int64_t from, int64_t to) {
      const int64_t offset = p.images->images[image].offset;
      run({.data = p.second.data + image * p.second.row_stride,
           .row_stride = 0,
           .column_stride = p.second.column_stride},
          offset + from, offset + to);
    });
  });
}

}  // namespace torchragged
