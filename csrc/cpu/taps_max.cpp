// Max pooling and its gradient: a few vectors of channels visit all the taps of one pixel.
#include <cmath>

#include "cpu/strips.h"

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

  template <int kLanes, int kVectors>
  TR_HD void run(const T* input, T* output, const Grid& grid, const Place& place) const {
    using Vector = Lanes<Accumulator<T>, kLanes>;
    using Rows = decltype(Vector{} > Vector{});
    Vector best[kVectors];
    Rows rows[kVectors];
    for (int index = 0; index < kVectors; ++index) {
      best[index] = Vector{} - INFINITY;
      rows[index] = Rows{} + grid.first_row();
    }
    grid.for_each([&](int32_t row, int64_t element) {
      for (int index = 0; index < kVectors; ++index) {
        const Vector value = load_lanes<kLanes>(input + place.input + element + index * kLanes);
        const Rows replaces = replaces_maximum(value, best[index]);
        best[index] = replaces ? value : best[index];
        if (kIndices) rows[index] = replaces ? Rows{} + row : rows[index];
      }
    });
    for (int index = 0; index < kVectors; ++index) {
      const int64_t to = place.output + index * kLanes;
      store_lanes(output + to, best[index]);
      if constexpr (kIndices) {
        store_lanes(indices + to, __builtin_convertvector(rows[index], Lanes<int32_t, kLanes>));
      }
    }
  }
};

template <class T, bool kTransposed>
struct Route {
  using Element = T;
  const int32_t* indices;

  template <int kLanes, int kVectors>
  TR_HD void run(const T* input, T* output, const Grid& grid, const Place& place) const {
    using Vector = Lanes<Accumulator<T>, kLanes>;
    using Mask = decltype(Vector{} > Vector{});
    Vector sums[kVectors] = {};
    grid.for_each([&](int32_t row, int64_t element) {
      for (int index = 0; index < kVectors; ++index) {
        const int64_t from = place.input + element + index * kLanes;
        const auto chosen =
            load_lanes<kLanes>(indices + (kTransposed ? from : place.output + index * kLanes));
        const Mask joined =
            __builtin_convertvector(chosen == (kTransposed ? place.output_row : row), Mask);
        sums[index] += bit_cast<Vector>(joined & bit_cast<Mask>(load_lanes<kLanes>(input + from)));
      }
    });
    for (int index = 0; index < kVectors; ++index) {
      store_lanes(output + place.output + index * kLanes, sums[index]);
    }
  }
};

template <class Op>
class GridWorker {
  using T = typename Op::Element;
  static constexpr int kLanes = kVectorBytes / sizeof(Accumulator<T>);
  static constexpr int kVectors = std::is_same_v<T, float> ? 4 : 1;

 public:
  GridWorker(const Mapping& mapping, const Op& op) : mapping_(mapping), op_(op) {}

  void start() {}

  void run(const Strip& strip) {
    const Op op = op_;
    const T* input = static_cast<const T*>(mapping_.input);
    T* output = static_cast<T*>(mapping_.output);
    const int64_t channels = mapping_.channels, image = strip.source.offset * channels;
    Grid grid{rows.begin(strip.y), rows.end(strip.y), nullptr, nullptr,
              strip.source.width,  channels};
    // A last, partial vector spills into the following pixels. That does no harm while it reads
    // within the input and writes where this strip will write again.
    const int64_t spill = ceil_div<int64_t>(-channels & (kLanes - 1), channels);
    const int64_t lowest_row = grid.y_begin == grid.y_end ? 0 : grid.y_end[-1].index;
    const int64_t room = mapping_.source.pixels - strip.input_row(lowest_row) - spill;
    for (int32_t x = strip.first; x < strip.last; ++x) {
      grid.x_begin = columns.begin(x);
      grid.x_end = columns.end(x);
      const bool may_spill =
          x + spill < strip.last && (grid.x_begin == grid.x_end || grid.x_end[-1].index < room);
      const int64_t pixel = (strip.output_row() + x) * channels;
      const auto place = [&](int64_t channel) {
        return Place{image + channel, pixel + channel, strip.y * strip.target.width + x};
      };
      int64_t channel = 0;
      if constexpr (kVectors > 1) {
        for (; channel + kVectors * kLanes <= channels; channel += kVectors * kLanes) {
          op.template run<kLanes, kVectors>(input, output, grid, place(channel));
        }
      }
      for (; channel + (may_spill ? 1 : kLanes) <= channels; channel += kLanes) {
        op.template run<kLanes, 1>(input, output, grid, place(channel));
      }
      for (; channel < channels; ++channel)
        op.template run<1, 1>(input, output, grid, place(channel));
    }
  }

  AxisTaps<float> rows, columns;  // Each output's taps rise.

 private:
  const Mapping& mapping_;
  Op op_;
};

template <template <class, bool> class Op, class Indices>
void run_grid(Context& context, const Mapping& mapping, Dtype dtype,
              const Lister<AxisTaps<float>>& lister, Indices* indices, bool variant) {
  dispatch(dtype, [&]<class T>(T) {
    if (variant) {
      for_each_strip<GridWorker<Op<T, true>>>(context, mapping, lister, Op<T, true>{indices});
    } else {
      for_each_strip<GridWorker<Op<T, false>>>(context, mapping, lister, Op<T, false>{indices});
    }
  });
}

}  // namespace

void max_listed(Context& context, const Mapping& mapping, Dtype dtype,
                const Lister<AxisTaps<float>>& lister, int32_t* indices) {
  run_grid<Maximum>(context, mapping, dtype, lister, indices, indices != nullptr);
}

void route_listed(Context& context, const Mapping& mapping, Dtype dtype,
                  const Lister<AxisTaps<float>>& lister, const int32_t* indices, bool transposed) {
  run_grid<Route>(context, mapping, dtype, lister, indices, transposed);
}

}  // namespace torchragged
