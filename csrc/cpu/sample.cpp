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

  // Every tap becomes several, one for each of an axis's. The new ones are written from the back.
  template <int kTaps>
  void multiply(const TapBlock& axis, int32_t stride, int count) {
    for (int next = kTaps - 1; next >= 0; --next) {
      for (int tap = 0; tap < taps; ++tap) {
        const int to = next * taps + tap;
#pragma GCC ivdep
        for (int point = 0; point < count; ++point) {
          const int32_t row = rows[tap][point], index = axis.rows[next][point];
          rows[to][point] = (row | index) < 0 ? -1 : row + index * stride;
          weights[to][point] = weights[tap][point] * axis.weights[next][point];
        }
      }
    }
    taps *= kTaps;
  }
};

template <class A, int kTaps, SamplePadding kPadding>
void list_axis(const SampleAxis<A, kTaps>& given, const A* __restrict coordinates, int count,
               TapBlock<A>& __restrict block) {
  const SampleAxis<A, kTaps> axis = given;
  for (int point = 0; point < count; ++point) {
    const PointTaps<A, kTaps> taps = axis.taps(coordinates[point], kPadding);
    TR_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      block.rows[tap][point] = taps.index[tap];
      block.weights[tap][point] = taps.weight[tap];
    }
  }
  block.taps = kTaps;
}

template <class A, int kTaps>
void list_taps(const Sampler& sampler, const Image& image, int64_t first, int count, int slope_axis,
               TapBlock<A>& block) {
  using enum SamplePadding;
  const auto list = sampler.padding == kZeros    ? list_axis<A, kTaps, kZeros>
                    : sampler.padding == kBorder ? list_axis<A, kTaps, kBorder>
                                                 : list_axis<A, kTaps, kReflection>;
  const A* grid = static_cast<const A*>(sampler.grid) + first * sampler.axes;
  A coordinates[3][kBlock];
  if (sampler.axes == 2) {
    for (int64_t point = 0; point < count; ++point) {
      for (int axis = 0; axis < 2; ++axis) coordinates[axis][point] = grid[2 * point + axis];
    }
  } else {
    for (int64_t point = 0; point < count; ++point) {
      for (int axis = 0; axis < 3; ++axis) coordinates[axis][point] = grid[3 * point + axis];
    }
  }
  TapBlock<A> further;
  for (int axis = 0, stride = 1; axis < sampler.axes; ++axis) {
    const int32_t length = length_along(image, axis);
    const SampleAxis<A, kTaps> along(sampler, length, sampler.orders[axis] + (axis == slope_axis));
    list(along, coordinates[axis], count, axis == 0 ? block : further);
    if (axis > 0) block.template multiply<kTaps>(further, stride, count);
    stride *= length;
  }
}

// A block of one image's points.
template <class A>
struct Points {
  const Sampler& sampler;
  const Image& image;
  int64_t first;
  int count;

  // With a `slope_axis`, the weights are those of one more derivative along it.
  void list(TapBlock<A>& block, int slope_axis = -1) const {
    const auto lister = sampler.mode == SampleMode::kNearest  ? list_taps<A, 1>
                        : sampler.mode == SampleMode::kLinear ? list_taps<A, 2>
                                                              : list_taps<A, 4>;
    lister(sampler, image, first, count, slope_axis, block);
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

// With kTaps as 0, their number is the block's.
template <class P, int kTaps, class T, class A>
__attribute__((noinline)) void blend(const TapBlock<A>& block, int count, Pixels<T> pixels,
                                     int64_t first, int64_t last, A* output) {
  const int taps = kTaps ? kTaps : block.taps;
  for (int point = 0; point < count; ++point, output += pixels.channels) {
    for (int64_t channel = first; channel < last; channel += P::kSize) {
      P sum;
      for (int tap = 0; tap < taps; ++tap) {
        sum.add(pixels[block.rows[tap][point]] + channel, block.weights[tap][point]);
      }
      sum.write(output + channel);
    }
  }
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
    for_each_piece<A>(channels, [&]<class P>(P, int64_t first, int64_t last) {
      if constexpr (std::is_same_v<T, float> && P::kSize <= 4) {
        if (block.taps == 4) return blend<P, 4>(block, points.count, pixels, first, last, output);
      }
      blend<P, 0>(block, points.count, pixels, first, last, output);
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
    A dots[kMostTaps][kBlock];  // Of each tap's pixel with its point's gradient.
    std::fill_n(&dots[0][0], block.taps * kBlock, A(0));
    for_each_piece<A>(channels, [&]<class P>(P, int64_t first, int64_t last) {
      const A* grad = static_cast<const A*>(p.grad) + points.first * channels;
      for (int point = 0; point < count; ++point, grad += channels) {
        for (int tap = 0; tap < block.taps; ++tap) {
          const T* pixel = pixels[block.rows[tap][point]];
          auto sum = P::of(grad + first).times(pixel + first);
          for (int64_t channel = first + P::kSize; channel < last; channel += P::kSize) {
            sum += P::of(grad + channel).times(pixel + channel);
          }
          dots[tap][point] += P::total(sum);
        }
      }
    });
    for (int axis = 0; axis < axes; ++axis) {
      if (axis > 0) points.list(block, axis);
      A sums[kBlock] = {};
      for (int tap = 0; tap < block.taps; ++tap) {
        for (int point = 0; point < count; ++point) {
          sums[point] += block.weights[tap][point] * dots[tap][point];
        }
      }
      A* output = static_cast<A*>(p.output) + points.first * axes + axis;
      for (int point = 0; point < count; ++point) output[point * axes] = sums[point];
    }
  });
}

// Adds a block's terms to the rows [low, high) of its image.
template <class P, class A>
__attribute__((noinline)) void scatter(const TapBlock<A>& block, int count, const A* grad,
                                       int64_t channels, int64_t first, int64_t last, int32_t low,
                                       int32_t high, A* pixels) {
  const int taps = block.taps;
  for (int point = 0; point < count; ++point, grad += channels) {
    for (int64_t channel = first; channel < last; channel += P::kSize) {
      const P piece = P::of(grad + channel);
      for (int tap = 0; tap < taps; ++tap) {
        const int32_t row = block.rows[tap][point];
        if (row < low || row >= high) continue;
        piece.add_to(pixels + row * channels + channel, block.weights[tap][point]);
      }
    }
  }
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
        for_each_piece<A>(channels, [&]<class P>(P, int64_t first, int64_t last) {
          scatter<P>(block, points.count, grad, channels, first, last, low, high, output);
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
