// Weighted sums in two steps: the input's rows are blended into a line that stays in the first
// cache, and then that line's columns are blended into the output.
#include "cpu/strips.h"

namespace torchragged {
namespace {

constexpr int64_t kTileElements = 2048;

template <class A>
class SumWorker {
  static constexpr int kLanes = kVectorBytes / sizeof(A);
  using Vector = Lanes<A, kLanes>;

 public:
  SumWorker(const Mapping& mapping, Dtype dtype)
      : mapping_(mapping), dtype_(dtype), channels_(mapping.channels) {}

  // Cuts the columns into tiles.
  void start() {
    tiles_.clear();
    const auto width = static_cast<int32_t>(columns.starts.size()) - 1;
    const int64_t limit = std::max<int64_t>(kTileElements / channels_, 8);
    int64_t widest = 0;
    for (int32_t x = 0; x < width;) {
      Tile tile{x, x, INT32_MAX, 0};
      for (; x < width && x - tile.first < limit && tile.high - tile.low < limit; ++x) {
        for (const Tap<A>* tap = columns.begin(x); tap != columns.end(x); ++tap) {
          tile.low = std::min(tile.low, tap->index);
          tile.high = std::max(tile.high, tap->index + 1);
        }
      }
      tile.last = x;
      tile.low = std::min(tile.low, tile.high);
      widest = std::max<int64_t>({widest, tile.high - tile.low, tile.last - tile.first});
      tiles_.push_back(tile);
    }
    pitch_ = ceil_div<int64_t>(widest * channels_ + kLanes, kLanes) * kLanes;
    const size_t vectors = (is_narrow(dtype_) ? 2 + kRowsAtOnce : 2) * pitch_ / kLanes;
    if (memory_.size() < vectors) memory_.resize(vectors);
  }

  void run(const Strip& strip) {
    // A last, partial vector spills into the next pixel, which only a buffer of ours can bear.
    const bool direct = !is_narrow(dtype_) && channels_ % kLanes == 0;
    for (const Tile& tile : tiles_) {
      const int32_t first = std::max(tile.first, strip.first),
                    last = std::min(tile.last, strip.last);
      if (first >= last) continue;
      blend_rows(strip, tile);
      const int64_t start = (strip.output_row() + first) * channels_;
      A* results = direct ? static_cast<A*>(mapping_.output) + start : line(1);
      blend_columns(tile.low, first, last, results);
      if (!direct) write_wide(results, mapping_.output, dtype_, start, (last - first) * channels_);
    }
  }

  AxisTaps<A> rows, columns;

 private:
  static constexpr int kRowsAtOnce = 4;

  struct Tile {
    int32_t first, last;  // Output columns.
    int32_t low, high;    // The input columns that they read.
  };

  struct alignas(kVectorBytes) Block {
    A values[kLanes];
  };

  A* line(int index) { return reinterpret_cast<A*>(memory_.data()) + index * pitch_; }

  void blend_rows(const Strip& strip, const Tile& tile) {
    const Tap<A>*tap = rows.begin(strip.y), *end = rows.end(strip.y);
    switch (std::min<int64_t>(end - tap, kRowsAtOnce)) {
      case 0:
        return add_rows<0, true>(strip, tile, tap);
      case 1:
        return add_rows<1, true>(strip, tile, tap);
      case 2:
        return add_rows<2, true>(strip, tile, tap);
      case 3:
        return add_rows<3, true>(strip, tile, tap);
      default:
        add_rows<4, true>(strip, tile, tap);
    }
    for (tap += 4; end - tap >= 4; tap += 4) add_rows<4, false>(strip, tile, tap);
    for (; tap != end; ++tap) add_rows<1, false>(strip, tile, tap);
  }

  template <int kCount, bool kFirst>
  void add_rows(const Strip& strip, const Tile& tile, const Tap<A>* taps) {
    const int64_t count = (tile.high - tile.low) * channels_;
    const A* inputs[kRowsAtOnce];
    A weights[kRowsAtOnce];
    for (int tap = 0; tap < kCount; ++tap) {
      const int64_t start = (strip.input_row(taps[tap].index) + tile.low) * channels_;
      inputs[tap] = read_wide(mapping_.input, dtype_, start, count,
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

  void blend_columns(int32_t low, int32_t first, int32_t last, A* results) {
    const A* sums = line(0);
    const int64_t channels = channels_;
    const Tap<A>* taps = columns.taps.data();
    const int64_t* starts = columns.starts.data();
    for (int32_t x = first; x < last; ++x, results += channels) {
      const Tap<A>*begin = taps + starts[x], *end = taps + starts[x + 1];
      const auto blend = [&]<int kVectors>(int64_t channel) {
        Vector blended[kVectors] = {};
        for (const Tap<A>* tap = begin; tap != end; ++tap) {
          const A* from = sums + (tap->index - low) * channels + channel;
          for (int index = 0; index < kVectors; ++index) {
            blended[index] += tap->weight * load_lanes<kLanes>(from + index * kLanes);
          }
        }
        for (int index = 0; index < kVectors; ++index) {
          store_lanes(results + channel + index * kLanes, blended[index]);
        }
      };
      int64_t channel = 0;
      for (; channel + 4 * kLanes <= channels; channel += 4 * kLanes) {
        blend.template operator()<4>(channel);
      }
      for (; channel < channels; channel += kLanes) blend.template operator()<1>(channel);
    }
  }

  const Mapping& mapping_;
  Dtype dtype_;
  int64_t channels_, pitch_ = 0;
  std::vector<Tile> tiles_;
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
