// Weighted sums in two steps: the input's rows are blended into a line that stays in the
// cache, and then that line's columns are blended into the output.
#include "cpu/simd.h"
#include "cpu/strips.h"

namespace torchragged {
namespace {

// The line of a 16-bit type is shorter, since it has widened inputs beside it.
constexpr int64_t kTileElements = 16384, kNarrowTileElements = 1024;

template <class A>
class SumWorker {
  static constexpr int kWidth = kLanes<A>, kRowsAtOnce = 4, kFew = std::min(4, kWidth);

  struct Tile {
    int32_t first, last;  // Output columns.
    int32_t low, high;    // The input columns that they read.
  };

  struct Step {
    int64_t offset;  // In the line.
    A weight;
  };

 public:
  struct Plan : AxisTaps<A> {
    std::vector<Tile> tiles;
    std::vector<Step> steps;
    // 1, 2 or 4 if each column has been padded to as many steps, which read zeros; else 0.
    int fixed_steps = 0;
  };

  SumWorker(const Mapping& mapping, Dtype dtype)
      : mapping_(mapping),
        dtype_(dtype),
        channels_(mapping.channels),
        zeros_(whole_vectors(channels_)) {}

  void plan(Plan& columns) {
    const auto width = static_cast<int32_t>(columns.starts.size()) - 1;
    const int64_t elements = is_narrow(dtype_) ? kNarrowTileElements : kTileElements;
    const int64_t limit = std::max<int64_t>(elements / channels_, 8);
    int64_t most_taps = 0;
    columns.tiles.clear();
    for (int32_t x = 0; x < width;) {
      Tile tile{x, x, INT32_MAX, 0};
      for (; x < width && x - tile.first < limit && tile.high - tile.low < limit; ++x) {
        most_taps = std::max<int64_t>(most_taps, columns.end(x) - columns.begin(x));
        for (const Tap<A>* tap = columns.begin(x); tap != columns.end(x); ++tap) {
          tile.low = std::min(tile.low, tap->index);
          tile.high = std::max(tile.high, tap->index + 1);
        }
      }
      tile.last = x;
      tile.low = std::min(tile.low, tile.high);
      reserve(std::max(tile.high - tile.low, tile.last - tile.first));
      columns.tiles.push_back(tile);
    }
    const int fixed = columns.fixed_steps = most_taps <= 1   ? 1
                                            : most_taps <= 2 ? 2
                                            : most_taps <= 4 ? 4
                                                             : 0;
    columns.steps.assign(fixed ? int64_t{fixed} * width : columns.starts[width], {-zeros_, 0});
    for (const Tile& tile : columns.tiles) {
      for (int32_t x = tile.first; x < tile.last; ++x) {
        Step* step = columns.steps.data() + (fixed ? int64_t{fixed} * x : columns.starts[x]);
        for (const Tap<A>* tap = columns.begin(x); tap != columns.end(x); ++tap) {
          *step++ = {(tap->index - tile.low) * channels_, tap->weight};
        }
      }
    }
  }

  void run(const Strip& strip, const AxisTaps<A>& rows, const Plan& columns) {
    if (repeat_row(strip, rows)) return;
    // A last, partial vector spills into the next pixel, which only a buffer of ours can bear.
    const bool direct =
        !is_narrow(dtype_) && (channels_ % kWidth == 0 || channels_ == 1 || channels_ == kFew);
    for (const Tile& tile : columns.tiles) {
      const int32_t first = std::max(tile.first, strip.first),
                    last = std::min(tile.last, strip.last);
      if (first >= last) continue;
      blend_rows(strip, tile, rows);
      const int64_t start = (strip.output_row() + first) * channels_;
      A* results = direct ? static_cast<A*>(mapping_.output) + start : line(1);
      if (columns.fixed_steps == 1) {
        blend_columns<1>(columns, first, last, results);
      } else if (columns.fixed_steps == 2) {
        blend_columns<2>(columns, first, last, results);
      } else if (columns.fixed_steps == 4) {
        blend_columns<4>(columns, first, last, results);
      } else {
        blend_columns<0>(columns, first, last, results);
      }
      if (!direct)
        write_elements(dtype_, results, (last - first) * channels_, mapping_.output, start);
    }
  }

 private:
  struct alignas(kVectorBytes) Block {
    A values[kWidth];
  };

  static int64_t whole_vectors(int64_t count) { return ceil_div<int64_t>(count, kWidth) * kWidth; }

  // The memory is a pixel of zeros, the line, a line of results, and lines for 16-bit inputs.
  void reserve(int64_t pixels) {
    pitch_ = std::max(pitch_, whole_vectors(pixels * channels_) + kWidth);
    memory_.resize((zeros_ + (is_narrow(dtype_) ? 2 + kRowsAtOnce : 2) * pitch_) / kWidth);
  }

  A* line(int index) { return reinterpret_cast<A*>(memory_.data()) + zeros_ + index * pitch_; }

  // The gradients of pooling and shrinking have many rows that are zero, or equal to the one above.
  bool repeat_row(const Strip& strip, const AxisTaps<A>& rows) {
    const int64_t pixel_bytes = channels_ * (is_narrow(dtype_) ? 2 : int64_t{sizeof(A)});
    const int64_t bytes = (strip.last - strip.first) * pixel_bytes;
    const int64_t start = strip.output_row() + strip.first;
    char* to = static_cast<char*>(mapping_.output) + start * pixel_bytes;
    const Tap<A>*begin = rows.begin(strip.y), *end = rows.end(strip.y);
    const bool follows = start == end_of_whole_row_ && strip.y > rows.first;
    if (strip.last - strip.first == strip.target.width) end_of_whole_row_ = start + strip.last;
    if (begin == end) {
      memset(to, 0, bytes);
    } else if (follows && std::equal(begin, end, rows.begin(strip.y - 1), begin)) {
      memcpy(to, to - strip.target.width * pixel_bytes, bytes);
    } else {
      return false;
    }
    return true;
  }

  void blend_rows(const Strip& strip, const Tile& tile, const AxisTaps<A>& rows) {
    const Tap<A>*tap = rows.begin(strip.y), *end = rows.end(strip.y);
    switch (std::min<int64_t>(end - tap, kRowsAtOnce)) {
      case 1:
        return add_rows<1, true>(strip, tile, tap);
      case 2:
        return add_rows<2, true>(strip, tile, tap);
      case 3:
        return add_rows<3, true>(strip, tile, tap);
      default:
        add_rows<4, true>(strip, tile, tap);
    }
    const Tap<A>* const first = tap;
    // The elements whose sums are carried, in the line that has no results yet.
    const int64_t count = end - first > kTapsInRun ? (tile.high - tile.low) * channels_ : 0;
    A *runs = line(0), *totals = line(1);
    std::fill_n(totals, count, A(0));
    for (tap += 4; end - tap >= 4; tap += 4) {
      if ((tap - first) % kTapsInRun == 0) {
        for (int64_t index = 0; index < count; ++index) carry(totals[index], runs[index]);
      }
      add_rows<4, false>(strip, tile, tap);
    }
    for (; tap != end; ++tap) add_rows<1, false>(strip, tile, tap);
    for (int64_t index = 0; index < count; ++index) runs[index] += totals[index];
  }

  template <int kCount, bool kFirst>
  void add_rows(const Strip& strip, const Tile& tile, const Tap<A>* taps) {
    const int64_t count = (tile.high - tile.low) * channels_;
    const A* inputs[kRowsAtOnce];
    A weights[kRowsAtOnce];
    for (int tap = 0; tap < kCount; ++tap) {
      const int64_t start = (strip.input_row(taps[tap].index) + tile.low) * channels_;
      inputs[tap] = view_elements(dtype_, mapping_.input, start, count,
                                  is_narrow(dtype_) ? line(2 + tap) : nullptr);
      weights[tap] = taps[tap].weight;
    }
    A* sums = line(0);
#pragma GCC ivdep
    for (int64_t index = 0; index < count; ++index) {
      A sum = kFirst ? 0 : sums[index];
      for (int tap = 0; tap < kCount; ++tap) sum += weights[tap] * inputs[tap][index];
      sums[index] = sum;
    }
  }

  template <int kVectors, int kCount = kWidth>
  TR_HD static void blend(const A* from, const Step* steps, int64_t count, A* to) {
    Vector<A, kCount> blended[kVectors] = {};
    const auto add = [&](int64_t begin, int64_t end) __attribute__((always_inline)) {
      for (int64_t step = begin; step < end; ++step) {
        for (int64_t index = 0; index < kVectors; ++index) {
          blended[index] +=
              steps[step].weight * load<A, kCount>(from + steps[step].offset + index * kWidth);
        }
      }
    };
    if (count <= kTapsInRun) {
      add(0, count);
    } else {
      Vector<A, kCount> totals[kVectors] = {};
      for (int64_t begin = 0; begin < count; begin += kTapsInRun) {
        add(begin, std::min(begin + kTapsInRun, count));
        for (int64_t index = 0; index < kVectors; ++index) carry(totals[index], blended[index]);
      }
      for (int64_t index = 0; index < kVectors; ++index) blended[index] += totals[index];
    }
    for (int64_t index = 0; index < kVectors; ++index) store(to + index * kWidth, blended[index]);
  }

  template <int kFixed>
  __attribute__((noinline)) void blend_columns(const Plan& columns, int32_t first, int32_t last,
                                               A* results) {
    const A* sums = line(0);
    const int64_t channels = channels_, *starts = columns.starts.data();
    const Step* all_steps = columns.steps.data();
    const auto for_each_column = [&](const auto& body) {
      for (int64_t x = first; x < last; ++x, results += channels) {
        body(all_steps + (kFixed ? kFixed * x : starts[x]),
             kFixed ? kFixed : starts[x + 1] - starts[x]);
      }
    };
    // Loads that straddle the line's recent stores are slow, so they are no wider than need be.
    if (channels == 1) {
      return for_each_column(
          [&](const Step* steps, int64_t count) { blend<1, 1>(sums, steps, count, results); });
    }
    if (channels <= kFew) {
      return for_each_column(
          [&](const Step* steps, int64_t count) { blend<1, kFew>(sums, steps, count, results); });
    }
    if (channels <= kWidth) {
      return for_each_column(
          [&](const Step* steps, int64_t count) { blend<1>(sums, steps, count, results); });
    }
    for_each_column([&](const Step* steps, int64_t count) {
      int64_t channel = 0;
      for (; channel + int64_t{4} * kWidth <= channels; channel += int64_t{4} * kWidth) {
        blend<4>(sums + channel, steps, count, results + channel);
      }
      for (; channel < channels; channel += kWidth)
        blend<1>(sums + channel, steps, count, results + channel);
    });
  }

  const Mapping& mapping_;
  Dtype dtype_;
  int64_t channels_, zeros_, pitch_ = 0;
  int64_t end_of_whole_row_ = -1;  // The last one that this thread wrote, in pixels.
  std::vector<Block> memory_;
};

}  // namespace

template <class A>
void sum_listed(Context& context, const Mapping& mapping, Dtype dtype,
                const Lister<AxisTaps<A>>& lister) {
  for_each_strip<SumWorker<A>>(context, mapping, lister, dtype);
}

template void sum_listed(Context&, const Mapping&, Dtype, const Lister<AxisTaps<float>>&);
template void sum_listed(Context&, const Mapping&, Dtype, const Lister<AxisTaps<double>>&);

}  // namespace torchragged
