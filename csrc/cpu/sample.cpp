// Points are taken in blocks. Vectorised loops list a block's taps, and then the channels are read.
#include "common/sample.h"

#include <vector>

#include "cpu/channel_pieces.h"
#include "cpu/spans.h"

namespace torchragged {
namespace {

constexpr int kBlock = 64;
constexpr int kMostTaps = 16;  // Of a bicubic point.
constexpr int kPointCost = 8;  // Of finding a point's taps, in elements that could be moved.

// Tap t of each point reads rows[t] of its image, or zero for -1.
template <class A>
struct alignas(kVectorBytes) TapBlock {
  int32_t rows[kMostTaps][kBlock];
  A weights[kMostTaps][kBlock];
  int taps = 0;
};

template <class A, int kTaps>
void list_taps(const Sampler& sampler, const Image& image, const A (&coordinates)[3][kBlock],
               int slope_axis, TapBlock<A>& __restrict block) {
  using Rows = Vector<int32_t, kLanes<A>>;
  const auto along = [&](int axis) {
    return SampleAxis<A, kTaps>(sampler, length_along(image, axis),
                                sampler.orders[axis] + (axis == slope_axis));
  };
  const auto rows_of = [](Vector<A> pixels) { return __builtin_convertvector(pixels, Rows); };
  const auto sum_or_none = [](Rows a, Rows b) { return (a + b) | (a | b) >> 31; };
  const SampleAxis<A, kTaps> x_axis = along(0), y_axis = along(1);
  constexpr int kInPlane = kTaps * kTaps;
  for (int point = 0; point < kBlock; point += kLanes<A>) {
    const auto x = x_axis.taps(load(coordinates[0] + point));
    const auto y = y_axis.taps(load(coordinates[1] + point));
    TR_UNROLL for (int j = 0; j < kTaps; ++j) {
      const Rows line = rows_of(y.pixel[j]) * image.width;
      TR_UNROLL for (int i = 0; i < kTaps; ++i) {
        store(block.rows[j * kTaps + i] + point, sum_or_none(line, rows_of(x.pixel[i])));
        store(block.weights[j * kTaps + i] + point, x.weight[i] * y.weight[j]);
      }
    }
  }
  block.taps = kInPlane;
  if (kTaps == 4 || sampler.axes == 2) return;
  const SampleAxis<A, kTaps> z_axis = along(2);
  for (int point = 0; point < kBlock; point += kLanes<A>) {
    const auto z = z_axis.taps(load(coordinates[2] + point));
    // The first slice comes last, as it overwrites the taps of the plane.
    TR_UNROLL for (int k = kTaps - 1; k >= 0; --k) {
      const Rows slice = rows_of(z.pixel[k]) * (image.height * image.width);
      TR_UNROLL for (int tap = 0; tap < kInPlane; ++tap) {
        const Rows row = load<int32_t, kLanes<A>>(block.rows[tap] + point);
        store(block.rows[k * kInPlane + tap] + point, sum_or_none(slice, row));
        store(block.weights[k * kInPlane + tap] + point,
              load(block.weights[tap] + point) * z.weight[k]);
      }
    }
  }
  block.taps = kInPlane * kTaps;
}

// A block of one image's points.
template <class A>
struct Points {
  const Sampler& sampler;
  const Image& image;
  int64_t first;
  int count;
  alignas(kVectorBytes) A coordinates[3][kBlock];

  Points(const Sampler& settings, const Image& source, int64_t start, int points)
      : sampler(settings), image(source), first(start), count(points) {
    if (count < kBlock) std::fill_n(&coordinates[0][0], 3 * kBlock, A(0));
    sampler.axes == 2 ? read_grid<2>() : read_grid<3>();
  }

  template <int kAxes>
  void read_grid() {
    const A* grid = static_cast<const A*>(sampler.grid) + first * kAxes;
#pragma GCC ivdep
    for (int64_t point = 0; point < count; ++point) {
      for (int axis = 0; axis < kAxes; ++axis)
        coordinates[axis][point] = grid[kAxes * point + axis];
    }
  }

  // With a `slope_axis`, the weights are those of one more derivative along it.
  void list(TapBlock<A>& block, int slope_axis = -1) const {
    const auto lister = sampler.mode == SampleMode::kNearest  ? list_taps<A, 1>
                        : sampler.mode == SampleMode::kLinear ? list_taps<A, 2>
                                                              : list_taps<A, 4>;
    lister(sampler, image, coordinates, slope_axis, block);
  }
};

template <class A, class Body>
void for_each_block(const Sampler& sampler, int32_t index, int32_t first, int32_t last,
                    const Body& body) {
  const int64_t offset = sampler.points.images[index].offset;
  for (; first < last; first += kBlock) {
    body(Points<A>{sampler, sampler.source.images[index], offset + first,
                   std::min(kBlock, last - first)});
  }
}

template <class A, class Body>
void for_all_blocks(Context& context, const Sampler& sampler, const Body& body) {
  const int64_t grain = row_grain(int64_t{sampler.channels} + kPointCost);
  context.parallel_for(sampler.points.pixels, grain, [&](int64_t begin, int64_t end) {
    for_each_span(sampler.points, begin, end, [&](int32_t index, int32_t first, int32_t last) {
      for_each_block<A>(sampler, index, first, last, body);
    });
  });
}

// The pixels of one image, and a pixel of zeros for the taps outside it.
template <class T>
struct Pixels {
  const T *first, *zeros;
  int64_t channels;

  TR_HD const T* operator[](int32_t row) const { return row < 0 ? zeros : first + row * channels; }
};

// Calls body(piece, taps, first, last), as `for_each_piece` does. Where the loop over the taps
// would cost as much as their reads, `taps` is their number as a constant; otherwise it is 0.
template <class T, class A, class Body>
TR_HD void for_each_piece_of(const TapBlock<A>& block, int64_t channels, const Body& body) {
  for_each_piece<A>(channels, [&]<class P>(P piece, int64_t first, int64_t last) {
    if constexpr (std::is_same_v<T, float> && P::kSize <= 4) {
      if (block.taps == 1) return body(piece, std::integral_constant<int, 1>{}, first, last);
      if (block.taps == 4) return body(piece, std::integral_constant<int, 4>{}, first, last);
    }
    body(piece, std::integral_constant<int, 0>{}, first, last);
  });
}

// Calls body(point, channel) for the pieces of P from `first` to `last`. Wide pieces keep to one
// pixel at a time, and narrow ones, of which there are few, to their inner loop.
template <class P, class Body>
TR_HD void for_each_place(int count, int64_t first, int64_t last, const Body& body) {
  if constexpr (P::kSize <= 4 && sizeof(P) == P::kSize * sizeof(float)) {
    for (int64_t channel = first; channel < last; channel += P::kSize) {
      for (int64_t point = 0; point < count; ++point) body(point, channel);
    }
  } else {
    for (int64_t point = 0; point < count; ++point) {
      for (int64_t channel = first; channel < last; channel += P::kSize) body(point, channel);
    }
  }
}

template <class P, int kTaps, class T, class A>
__attribute__((noinline)) void blend(const TapBlock<A>& block, int count, const Pixels<T> pixels,
                                     int64_t first, int64_t last, A* __restrict output) {
  const int taps = kTaps ? kTaps : block.taps;
  for_each_place<P>(count, first, last, [&](int64_t point, int64_t channel) {
    P sum;
    for (int tap = 0; tap < taps; ++tap) {
      sum.add(pixels[block.rows[tap][point]] + channel, block.weights[tap][point]);
    }
    sum.write(output + point * pixels.channels + channel);
  });
}

// Adds to `dots` the product of each tap's pixel with its point's gradient.
template <class P, int kTaps, class T, class A>
__attribute__((noinline)) void add_dots(const TapBlock<A>& block, int count, const Pixels<T> pixels,
                                        int64_t first, int64_t last, const A* grad,
                                        A (*__restrict dots)[kBlock]) {
  const int taps = kTaps ? kTaps : block.taps;
  for_each_place<P>(count, first, last, [&](int64_t point, int64_t channel) {
    const P piece = P::of(grad + point * pixels.channels + channel);
    for (int tap = 0; tap < taps; ++tap) {
      dots[tap][point] += piece.dot(pixels[block.rows[tap][point]] + channel);
    }
  });
}

template <class T>
void sample(Context& context, const Sample& p) {
  using A = Accumulator<T>;
  const int64_t channels = p.sampler.channels;
  const std::vector<T> zeros(channels, static_cast<T>(0.f));
  for_all_blocks<A>(context, p.sampler, [&](const Points<A>& points) {
    TapBlock<A> block;
    points.list(block);
    const Pixels<T> pixels{static_cast<const T*>(p.input) + points.image.offset * channels,
                           zeros.data(), channels};
    A* output = static_cast<A*>(p.output) + points.first * channels;
    for_each_piece_of<T>(block, channels, [&]<class P>(P, auto taps, int64_t first, int64_t last) {
      blend<P, taps>(block, points.count, pixels, first, last, output);
    });
  });
}

template <class T>
void slopes(Context& context, const SampleSlopes& p) {
  using A = Accumulator<T>;
  const int64_t channels = p.sampler.channels, axes = p.sampler.axes;
  const std::vector<T> zeros(channels, static_cast<T>(0.f));
  for_all_blocks<A>(context, p.sampler, [&](const Points<A>& points) {
    const int count = points.count;
    TapBlock<A> block;
    points.list(block, 0);
    const Pixels<T> pixels{static_cast<const T*>(p.input) + points.image.offset * channels,
                           zeros.data(), channels};
    A dots[kMostTaps][kBlock];
    std::fill_n(&dots[0][0], block.taps * kBlock, A(0));
    const A* grad = static_cast<const A*>(p.grad) + points.first * channels;
    for_each_piece_of<T>(block, channels, [&]<class P>(P, auto taps, int64_t first, int64_t last) {
      add_dots<P, taps>(block, count, pixels, first, last, grad, dots);
    });
    for (int axis = 0; axis < axes; ++axis) {
      if (axis > 0) points.list(block, axis);
      A sums[kBlock] = {};
      for (int tap = 0; tap < block.taps; ++tap) {
        for (int point = 0; point < kBlock; ++point) {
          sums[point] += block.weights[tap][point] * dots[tap][point];
        }
      }
      A* output = static_cast<A*>(p.output) + points.first * axes + axis;
      for (int point = 0; point < count; ++point) output[point * axes] = sums[point];
    }
  });
}

// Adds a block's terms to the rows [low, high) of its image.
template <class P, int kTaps, class A>
__attribute__((noinline)) void scatter(const TapBlock<A>& block, int count, const A* grad,
                                       int64_t channels, int64_t first, int64_t last, int32_t low,
                                       int32_t high, A* __restrict pixels) {
  const int taps = kTaps ? kTaps : block.taps;
  for_each_place<P>(count, first, last, [&](int64_t point, int64_t channel) {
    const P piece = P::of(grad + point * channels + channel);
    for (int tap = 0; tap < taps; ++tap) {
      const int32_t row = block.rows[tap][point];
      if (static_cast<uint32_t>(row - low) >= static_cast<uint32_t>(high - low)) continue;
      piece.add_to(pixels + row * channels + channel, block.weights[tap][point]);
    }
  });
}

// A thread owns a span of pixels, and goes through all points of the images that it touches.
template <class A>
void spread(Context& context, const SpreadSamples& p) {
  const Sampler& sampler = p.sampler;
  const int64_t channels = sampler.channels, pixels = sampler.source.pixels;
  const int64_t work = ceil_div(pixels + sampler.points.pixels, pixels) * (channels + kPointCost);
  context.parallel_for(pixels, row_grain(work), [&](int64_t begin, int64_t end) {
    for_each_span(sampler.source, begin, end, [&](int32_t index, int32_t low, int32_t high) {
      A* output = static_cast<A*>(p.output) + sampler.source.images[index].offset * channels;
      std::fill(output + low * channels, output + high * channels, A(0));
      const auto add = [&](const Points<A>& points) {
        TapBlock<A> block;
        points.list(block);
        const A* grad = static_cast<const A*>(p.grad) + points.first * channels;
        for_each_piece_of<A>(
            block, channels, [&]<class P>(P, auto taps, int64_t first, int64_t last) {
              scatter<P, taps>(block, points.count, grad, channels, first, last, low, high, output);
            });
      };
      for_each_block<A>(sampler, index, 0, sampler.points.images[index].pixels, add);
    });
  });
}

// The pixels [first, last) of an image, a row at a time. Its terms add up in the order of torch's.
template <class A>
void fill_grid(const AffineGrid& p, int32_t index, int32_t first, int32_t last) {
  const Image& image = p.geometry.images[index];
  const int64_t channels = p.channels, columns = p.axes + 1;
  const A* matrix = static_cast<const A*>(p.matrices) + index * channels * columns;
  A* output = static_cast<A*>(p.output) + image.offset * channels;
  // The channels repeat along a line, so that any number of them fills the vectors.
  const int64_t length = image.width * channels;
  std::vector<A> lines(length * columns);
  for (int32_t x = 0; x < image.width; ++x) {
    const A along = p.coordinate<A>(x, image.width);
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int64_t column = 0; column < columns; ++column) {
        lines[column * length + x * channels + channel] =
            matrix[channel * columns + column] * (column == 0 ? along : 1);
      }
    }
  }
  const A *by_x = lines.data(), *by_y = by_x + length, *by_z = by_y + length;
  const A* constant = by_x + p.axes * length;
  for (int32_t line = first / image.width; int64_t{line} * image.width < last; ++line) {
    const A y = p.coordinate<A>(line % image.height, image.height);
    const A z = p.coordinate<A>(line / image.height, image.depth());
    const int64_t start = line * length, end = std::min(last * channels - start, length);
    const bool is_volume = p.axes == 3;
#pragma GCC ivdep
    for (int64_t at = std::max<int64_t>(first * channels - start, 0); at < end; ++at) {
      const A sum = by_x[at] + by_y[at] * y;
      output[start + at] = (is_volume ? sum + by_z[at] * z : sum) + constant[at];
    }
  }
}

}  // namespace

TR_KERNEL(Sample) {
  dispatch(p.sampler.dtype, [&]<class T>(T) { sample<T>(context, p); });
}

TR_KERNEL(SampleSlopes) {
  dispatch(p.sampler.dtype, [&]<class T>(T) { slopes<T>(context, p); });
}

TR_KERNEL(SpreadSamples) {
  p.sampler.dtype == Dtype::kFloat64 ? spread<double>(context, p) : spread<float>(context, p);
}

TR_KERNEL(AffineGrid) {
  const auto fill = p.dtype == Dtype::kFloat64 ? fill_grid<double> : fill_grid<float>;
  context.parallel_for(p.geometry.pixels, row_grain(p.channels), [&](int64_t begin, int64_t end) {
    for_each_span(p.geometry, begin, end, [&](int32_t index, int32_t first, int32_t last) {
      if (first < last) fill(p, index, first, last);
    });
  });
}

}  // namespace torchragged
