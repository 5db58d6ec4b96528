// Max pooling and its gradient: a few vectors of channels visit all the taps of one pixel.
#include <bit>
#include <cmath>

#include "cpu/strips.h"
#include "cpu/widening_loads.h"

namespace torchragged {
namespace {

// One output pixel's taps. Pointers and offsets count from the start of the input image.
struct Grid {
  const Tap<float>*y_begin, *y_end, *x_begin, *x_end;
  int32_t width;
  int64_t channels;

  // Calls visit(row, element) for each tap.
  template <class Visit>
  TR_HD void for_each(const Visit& visit) const {
    for (const Tap<float>* y = y_begin; y != y_end; ++y) {
      for (const Tap<float>* x = x_begin; x != x_end; ++x) {
        const int32_t row = y->index * width + x->index;
        visit(row, row * channels);
      }
    }
  }

  TR_HD int32_t first_row() const {
    return y_begin == y_end || x_begin == x_end ? -1 : y_begin->index * width + x_begin->index;
  }
};

// Element offsets of some channels in the input image's first pixel and in the output pixel.
struct Place {
  int64_t input, output;
  int32_t output_row;  // Within its image.
};

template <class T, bool kIndices>
struct Maximum {
  using Element = T;
  int32_t* indices;

  template <int kCount, int kVectors>
  TR_HD void run(const T* input, Accumulator<T>* results, const Grid& grid,
                 const Place& place) const {
    using Vector = Lanes<Accumulator<T>, kCount>;
    using Rows = decltype(Vector{} > Vector{});
    const int64_t ahead = std::max<int64_t>(2 * grid.channels * sizeof(T), kPrefetchBytes / 2);
    Vector best[kVectors];
    Rows rows[kVectors];
    for (int64_t index = 0; index < kVectors; ++index) {
      best[index] = Vector{} - INFINITY;
      rows[index] = Rows{} + grid.first_row();
    }
    // Larger windows overlap so much that most taps are in the cache.
    const bool prefetches = kVectors == 4 && grid.y_end - grid.y_begin <= 4;
    grid.for_each([&](int32_t row, int64_t element) {
      if (prefetches) prefetch(input + place.input + element, ahead, sizeof(T) * kCount * kVectors);
      for (int64_t index = 0; index < kVectors; ++index) {
        const Vector value = load_lanes<kCount>(input + place.input + element + index * kCount);
        const Rows replaces = replaces_maximum(value, best[index]);
        best[index] = replaces ? value : best[index];
        if (kIndices) rows[index] = replaces ? Rows{} + row : rows[index];
      }
    });
    for (int64_t index = 0; index < kVectors; ++index) {
      store_lanes(results + index * kCount, best[index]);
      if constexpr (kIndices) {
        store_lanes(indices + place.output + index * kCount,
                    __builtin_convertvector(rows[index], Lanes<int32_t, kCount>));
      }
    }
  }
};

template <class T, bool kTransposed>
struct Route {
  using Element = T;
  const int32_t* indices;

  template <int kCount, int kVectors>
  TR_HD void run(const T* input, Accumulator<T>* results, const Grid& grid,
                 const Place& place) const {
    using Vector = Lanes<Accumulator<T>, kCount>;
    using Mask = decltype(Vector{} > Vector{});
    Vector sums[kVectors] = {};
    grid.for_each([&](int32_t row, int64_t element) {
      for (int64_t index = 0; index < kVectors; ++index) {
        const int64_t from = place.input + element + index * kCount;
        const auto chosen =
            load_lanes<kCount>(indices + (kTransposed ? from : place.output + index * kCount));
        const Mask joined =
            __builtin_convertvector(chosen == (kTransposed ? place.output_row : row), Mask);
        sums[index] += bit_cast<Vector>(joined & bit_cast<Mask>(load_lanes<kCount>(input + from)));
      }
    });
    for (int64_t index = 0; index < kVectors; ++index) {
      store_lanes(results + index * kCount, sums[index]);
    }
  }
};

template <class Op>
class GridWorker {
  using T = typename Op::Element;
  using A = Accumulator<T>;
  static constexpr int kWidth = kLanes<A>;

 public:
  using Plan = AxisTaps<float>;  // Each output's taps rise.

  GridWorker(const Mapping& mapping, Dtype dtype, const Op& op)
      : mapping_(mapping),
        dtype_(dtype),
        op_(op),
        spill_(ceil_div(-mapping.channels & (kWidth - 1), mapping.channels)) {}

  static void plan(Plan& /*columns*/) {}

  void run(const Strip& strip, const Plan& rows, const Plan& columns) {
    const int64_t start = (strip.output_row() + strip.first) * mapping_.channels;
    const int64_t count = int64_t{strip.last - strip.first} * mapping_.channels;
    if constexpr (std::is_same_v<T, A>) {
      compute(strip, rows, columns, static_cast<A*>(mapping_.output) + start);
    } else {
      wide_.resize(std::max<size_t>(wide_.size(), count));
      compute(strip, rows, columns, wide_.data());
      write_elements(dtype_, wide_.data(), count, mapping_.output, start);
    }
  }

 private:
  void compute(const Strip& strip, const Plan& rows, const Plan& columns, A* results) const {
    // A last, partial vector spills into the following pixels. That does no harm while it reads
    // within the input and writes where this strip will write again.
    const bool has_taps = rows.begin(strip.y) != rows.end(strip.y);
    const int64_t row_end = strip.input_row(has_taps ? rows.end(strip.y)[-1].index + 1 : 0);
    const bool may_read = row_end + spill_ <= mapping_.source.pixels;
    const int32_t end = may_read ? std::max(strip.last - spill_, strip.first) : strip.first;
    constexpr bool kTuned = std::is_same_v<A, float>;
    if (kTuned && mapping_.channels % (4 * kWidth) == 0) {
      sweep<kWidth, kTuned ? 4 : 1>(strip, rows, columns, strip.first, end, results);
    } else if (kTuned && mapping_.channels > kWidth && (-mapping_.channels & kWidth) == 0) {
      sweep<kWidth, kTuned ? 2 : 1>(strip, rows, columns, strip.first, end, results);
    } else {
      sweep<kWidth, 1>(strip, rows, columns, strip.first, end, results);
    }
    if (end < strip.last) sweep<1, 1>(strip, rows, columns, end, strip.last, results);
  }

  template <int kCount, int kVectors>
  __attribute__((noinline)) void sweep(const Strip& strip, const Plan& rows, const Plan& columns,
                                       int32_t first, int32_t last, A* results) const {
    const Op op = op_;
    const T* input = static_cast<const T*>(mapping_.input);
    const int64_t channels = mapping_.channels, image = strip.source.offset * channels;
    const int64_t* starts = columns.starts.data();
    const Tap<float>* taps = columns.taps.data();
    const int32_t row = strip.y * strip.target.width;
    Grid grid{rows.begin(strip.y), rows.end(strip.y), nullptr, nullptr,
              strip.source.width,  channels};
    int64_t pixel = (strip.output_row() + first) * channels;
    results += (first - strip.first) * channels;
    for (int32_t x = first; x < last; ++x, pixel += channels, results += channels) {
      grid.x_begin = taps + starts[x];
      grid.x_end = taps + starts[x + 1];
      for (int64_t channel = 0; channel < channels; channel += int64_t{kCount} * kVectors) {
        op.template run<kCount, kVectors>(input, results + channel, grid,
                                          {image + channel, pixel + channel, row + x});
      }
    }
  }

  const Mapping& mapping_;
  Dtype dtype_;
  Op op_;
  int32_t spill_;  // In pixels.
  std::vector<A> wide_;
};

// A pixel of a few channels would waste most of a vector. So whole rows are compared first, which
// leaves a line of maxima, and each output is the best of a few of those.
template <bool kIndices>
class LineWorker {
  static constexpr int kWidth = kLanes<float>;
  static constexpr int64_t kLongestLine = 4096;
  using Values = Lanes<float, kWidth>;
  using Rows = Lanes<int32_t, kWidth>;

 public:
  static constexpr int32_t kMostChannels = 4;
  using Plan = AxisTaps<float>;

  LineWorker(const Mapping& mapping, int32_t* indices)
      : mapping_(mapping), indices_(indices), by_pixel_(mapping, Dtype::kFloat32, {indices}) {}

  static void plan(Plan& /*columns*/) {}

  void run(const Strip& strip, const Plan& rows, const Plan& columns) {
    const int64_t count = int64_t{strip.source.width} * mapping_.channels;
    if (rows.end(strip.y) - rows.begin(strip.y) < 2 || count < kWidth || count > kLongestLine) {
      return by_pixel_.run(strip, rows, columns);
    }
    while (std::ssize(columns_) < count) columns_.push_back(columns_.size() / mapping_.channels);
    keys_.resize(columns_.size());
    const float* image =
        static_cast<const float*>(mapping_.input) + strip.input_row(0) * mapping_.channels;
    compare_rows(image, rows.begin(strip.y), rows.end(strip.y), strip.source.width, count);
    compare_columns(image, strip, columns);
  }

 private:
  // Keys are ordered as PyTorch prefers: by value with NaN on top, then by earlier row, or among
  // NaNs by later row. Their low half is the row, or its complement.
  TR_HD void store_keys(int64_t start, Values values, Rows rows) {
    const Rows bits = bit_cast<Rows>(values), size = bits & INT32_MAX;
    const Rows is_nan = size > bit_cast<int32_t>(INFINITY);
    const Rows high = is_nan ? Rows{} + INT32_MAX : bits < 0 ? -size : size;
    const Rows low = is_nan ? rows : ~rows;
    constexpr auto kFirst = [](int lane) { return lane / 2 + lane % 2 * kWidth; };
    constexpr auto kSecond = [](int lane) { return (lane + kWidth) / 2 + lane % 2 * kWidth; };
    static_assert(std::endian::native == std::endian::little);
    store_lanes(keys_.data() + start, shuffle<kFirst>(low, high));
    store_lanes(keys_.data() + start + kWidth / 2, shuffle<kSecond>(low, high));
  }

  void compare_rows(const float* image, const Tap<float>* begin, const Tap<float>* end,
                    int32_t width, int64_t count) {
    for (int64_t next = 0; next < count; next += kWidth) {
      const int64_t start = std::min(next, count - kWidth);
      Values best = load_lanes<kWidth>(image + begin->index * count + start);
      Rows rows = Rows{} + begin->index;
      for (const Tap<float>* y = begin + 1; y != end; ++y) {
        const Values values = load_lanes<kWidth>(image + y->index * count + start);
        const Rows replaces = replaces_maximum(values, best);
        best = replaces ? values : best;
        rows = replaces ? Rows{} + y->index : rows;
      }
      store_keys(start, best, rows * width + load_lanes<kWidth>(columns_.data() + start));
    }
  }

  void compare_columns(const float* image, const Strip& strip, const Plan& columns) {
    const int64_t channels = mapping_.channels, *keys = keys_.data();
    const int64_t* starts = columns.starts.data();
    const Tap<float>* taps = columns.taps.data();
    float* output = static_cast<float*>(mapping_.output);
    for (int64_t channel = 0; channel < channels; ++channel) {
      int64_t element = (strip.output_row() + strip.first) * channels + channel;
      for (int32_t x = strip.first; x < strip.last; ++x, element += channels) {
        int64_t key = INT64_MIN;
        for (int64_t tap = starts[x]; tap < starts[x + 1]; ++tap) {
          key = std::max(key, keys[taps[tap].index * channels + channel]);
        }
        const auto low = static_cast<int32_t>(key);
        const int32_t row = key == INT64_MIN ? -1 : low < 0 ? ~low : low;
        output[element] = row < 0 ? -INFINITY : image[row * channels + channel];
        if (kIndices) indices_[element] = row;
      }
    }
  }

  const Mapping& mapping_;
  int32_t* indices_;
  GridWorker<Maximum<float, kIndices>> by_pixel_;
  std::vector<int32_t> columns_;  // Of each element of a line.
  std::vector<int64_t> keys_;
};

template <template <class, bool> class Op, class Indices>
void run_grid(Context& context, const Mapping& mapping, Dtype dtype,
              const Lister<AxisTaps<float>>& lister, Indices* indices, bool variant) {
  dispatch(dtype, [&]<class T>(T) {
    if (variant) {
      for_each_strip<GridWorker<Op<T, true>>>(context, mapping, lister, dtype,
                                              Op<T, true>{indices});
    } else {
      for_each_strip<GridWorker<Op<T, false>>>(context, mapping, lister, dtype,
                                               Op<T, false>{indices});
    }
  });
}

}  // namespace

void max_listed(Context& context, const Mapping& mapping, Dtype dtype,
                const Lister<AxisTaps<float>>& lister, int32_t* indices) {
  if (dtype == Dtype::kFloat32 && mapping.channels <= LineWorker<true>::kMostChannels) {
    if (indices) return for_each_strip<LineWorker<true>>(context, mapping, lister, indices);
    return for_each_strip<LineWorker<false>>(context, mapping, lister, indices);
  }
  run_grid<Maximum>(context, mapping, dtype, lister, indices, indices != nullptr);
}

void route_listed(Context& context, const Mapping& mapping, Dtype dtype,
                  const Lister<AxisTaps<float>>& lister, const int32_t* indices, bool transposed) {
  if (transposed && dtype == Dtype::kFloat32 && scattering_is_quicker(mapping, lister)) {
    return scatter_listed(context, mapping, lister, indices);
  }
  run_grid<Route>(context, mapping, dtype, lister, indices, transposed);
}

}  // namespace torchragged
