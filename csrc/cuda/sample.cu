#include "common/sample.h"
#include "cuda/teams.cuh"

namespace torchragged {
namespace {

// A point's taps along x, y and z. An image has one tap along z.
template <class A, int kTaps>
struct SamplePoint {
  static constexpr int kDepthTaps = kTaps == 2 ? 2 : 1;  // Bicubic takes no volumes.
  struct {
    int32_t index[kTaps];
    A weight[kTaps];
  } along[3];

  // With a `slope_axis`, the weights are those of one more derivative along it.
  TR_DEVICE SamplePoint(const Sampler& sampler, const Image& image, int64_t point,
                        int slope_axis = -1) {
    const A* coordinates = static_cast<const A*>(sampler.grid) + point * sampler.axes;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      along[2].index[tap] = tap == 0 ? 0 : -1;
      along[2].weight[tap] = 1;
    }
#pragma unroll
    for (int axis = 0; axis < (kTaps == 4 ? 2 : 3); ++axis) {
      if (axis == sampler.axes) break;
      const SampleAxis<A, kTaps> own(sampler, length_along(image, axis),
                                     sampler.orders[axis] + (axis == slope_axis));
      const PointTaps<A, kTaps> taps = own.taps(load_global(coordinates + axis));
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        along[axis].index[tap] = static_cast<int32_t>(taps.pixel[tap]);
        along[axis].weight[tap] = taps.weight[tap];
      }
    }
  }

  TR_DEVICE A read(const Sampler& sampler, const Image& image, const void* input,
                   int32_t channel) const {
    A sum = 0;
#pragma unroll
    for (int k = 0; k < kDepthTaps; ++k) {
      if (k > 0 && sampler.axes == 2) break;
#pragma unroll
      for (int j = 0; j < kTaps; ++j) {
#pragma unroll
        for (int i = 0; i < kTaps; ++i) {
          const int32_t x = along[0].index[i], y = along[1].index[j], z = along[2].index[k];
          A value = 0;
          if ((x | y | z) >= 0) {
            const int64_t row = image.offset + (z * image.height + y) * image.width + x;
            value = load_widened<A>(input, sampler.dtype, row * sampler.channels + channel);
          }
          sum += along[0].weight[i] * along[1].weight[j] * along[2].weight[k] * value;
        }
      }
    }
    return sum;
  }

  // The least index that a tap reads along an axis, or INT32_MAX.
  TR_DEVICE int32_t start(int axis) const {
    int32_t least = INT32_MAX;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const int32_t index = along[axis].index[tap];
      if (index >= 0) least = min(least, index);
    }
    return least;
  }

  // Whether any tap reads this pixel, and if so with what weight in all.
  TR_DEVICE bool reads(const int32_t (&pixel)[3], A& weight) const {
    bool found = true;
    weight = 1;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      bool any = false;
      A sum = 0;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const bool same = along[axis].index[tap] == pixel[axis];
        any |= same;
        sum += same ? along[axis].weight[tap] : 0;
      }
      found &= any;
      weight *= sum;
    }
    return found;
  }
};

template <class A, int kTaps>
__global__ void __launch_bounds__(kRowThreads, 1) sample_kernel(Sample p, Teams teams) {
  const Sampler& sampler = p.sampler;
  const int32_t point = teams.item();
  if (point >= teams.items) return;
  const Image image = sampler.source.images[sampler.points.find(point)];
  const SamplePoint<A, kTaps> taps(sampler, image, point);
  A* output = static_cast<A*>(p.output) + int64_t{point} * sampler.channels;
#pragma unroll 1
  for (int32_t channel = teams.lane(); channel < sampler.channels; channel += teams.size()) {
    store_global(output + channel, taps.read(sampler, image, p.input, channel));
  }
}

template <class A, int kTaps>
__global__ void __launch_bounds__(kRowThreads, 1)
    sample_slopes_kernel(SampleSlopes p, Teams teams) {
  const Sampler& sampler = p.sampler;
  const int32_t point = min(teams.item(), teams.items - 1);  // Every thread must reach the shuffle.
  const Image image = sampler.source.images[sampler.points.find(point)];
  const A* grad = static_cast<const A*>(p.grad) + int64_t{point} * sampler.channels;
#pragma unroll 1
  for (int axis = 0; axis < sampler.axes; ++axis) {
    const SamplePoint<A, kTaps> taps(sampler, image, point, axis);
    A sum = 0;
#pragma unroll 1
    for (int32_t channel = teams.lane(); channel < sampler.channels; channel += teams.size()) {
      sum += load_global(grad + channel) * taps.read(sampler, image, p.input, channel);
    }
    for (int32_t mask = teams.size() / 2; mask > 0; mask /= 2) sum += shuffle_xor(sum, mask);
    if (teams.lane() == 0 && teams.item() == point) {
      store_global(static_cast<A*>(p.output) + int64_t{point} * sampler.axes + axis, sum);
    }
  }
}

template <class A, int kTaps>
__global__ void __launch_bounds__(kRowThreads, 1) sample_cells_kernel(SampleCells p, Teams teams) {
  const Sampler& sampler = p.sampler;
  const int32_t point = teams.item();
  if (point >= teams.items) return;
  const Image image = sampler.source.images[sampler.points.find(point)];
  const SamplePoint<A, kTaps> taps(sampler, image, point);
  const int32_t x = taps.start(0), y = taps.start(1), z = taps.start(2);
  const bool misses = max(max(x, y), z) == INT32_MAX;
  store_global(p.cells + point, misses ? SampleCells::kNoCell
                                       : image.offset + (z * image.height + y) * image.width + x);
}

// A point's taps span at most kTaps pixels from its cell, however they are padded. So the points
// that read a pixel lie in a few runs of the sorted cells, one for each row up to the pixel's own.
template <class A, int kTaps>
__global__ void __launch_bounds__(kRowThreads, 1)
    spread_samples_kernel(SpreadSamples p, Teams teams) {
  const Sampler& sampler = p.sampler;
  const int32_t row = teams.item(), points = sampler.points.pixels;
  if (row >= teams.items) return;
  const Image image = sampler.source.images[sampler.source.find(row)];
  const int32_t line = (row - image.offset) / image.width;
  const int32_t pixel[] = {row - image.offset - line * image.width, line % image.height,
                           line / image.height};
  const int32_t rows = min(pixel[1] + 1, kTaps), runs = rows * min(pixel[2] + 1, kTaps);
  const int64_t channels = sampler.channels;
#pragma unroll 1
  for (int32_t first = teams.lane(); first < channels; first += kTeamChannels * teams.size()) {
    A sums[kTeamChannels] = {};
#pragma unroll 1
    for (int32_t run = 0; run < runs; ++run) {
      const int32_t high = row - (run / rows * image.height + run % rows) * image.width;
      const int32_t low = high - min(pixel[0], kTaps - 1);
      int32_t place =
          first_not_before(points, [&](int32_t at) { return load_global(p.cells + at) < low; });
#pragma unroll 1
      for (; place < points && load_global(p.cells + place) <= high; ++place) {
        const int64_t point = load_global(p.order + place);
        A weight;
        if (!SamplePoint<A, kTaps>(sampler, image, point).reads(pixel, weight)) continue;
        const A* grad = static_cast<const A*>(p.grad) + point * channels;
#pragma unroll
        for (int index = 0; index < kTeamChannels; ++index) {
          const int32_t channel = first + index * teams.size();
          if (channel < channels) sums[index] += weight * load_global(grad + channel);
        }
      }
    }
#pragma unroll
    for (int index = 0; index < kTeamChannels; ++index) {
      const int32_t channel = first + index * teams.size();
      if (channel >= channels) break;
      store_global(static_cast<A*>(p.output) + row * channels + channel, sums[index]);
    }
  }
}

template <class A>
__global__ void __launch_bounds__(kRowThreads, 1) affine_grid_kernel(AffineGrid p, Teams teams) {
  const int32_t row = teams.item();
  if (row >= teams.items) return;
  const int32_t index = p.geometry.find(row);
  const Image image = p.geometry.images[index];
  const int32_t line = (row - image.offset) / image.width;
  const A x = p.coordinate<A>(row - image.offset - line * image.width, image.width);
  const A y = p.coordinate<A>(line % image.height, image.height);
  const A z = p.coordinate<A>(line / image.height, image.depth());
#pragma unroll 1
  for (int32_t channel = teams.lane(); channel < p.channels; channel += teams.size()) {
    const A* factors =
        static_cast<const A*>(p.matrices) + (int64_t{index} * p.channels + channel) * (p.axes + 1);
    A sum = load_global(factors) * x + load_global(factors + 1) * y;
    if (p.axes == 3) sum += load_global(factors + 2) * z;
    store_global(static_cast<A*>(p.output) + int64_t{row} * p.channels + channel,
                 sum + load_global(factors + p.axes));
  }
}

}  // namespace

TR_KERNEL(Sample) {
  const Teams teams(p.sampler.points.pixels, p.sampler.channels);
  dispatch_sampler(p.sampler, [&]<class A>(A, auto taps) {
    launch<sample_kernel<A, decltype(taps)::value>>(context, teams.shape(), p, teams);
  });
}

TR_KERNEL(SampleSlopes) {
  const Teams teams(p.sampler.points.pixels, p.sampler.channels);
  dispatch_sampler(p.sampler, [&]<class A>(A, auto taps) {
    if constexpr (decltype(taps)::value > 1) {
      launch<sample_slopes_kernel<A, decltype(taps)::value>>(context, teams.shape(), p, teams);
    }
  });
}

TR_KERNEL(SampleCells) {
  const Teams teams(p.sampler.points.pixels, 1);
  dispatch_sampler(p.sampler, [&]<class A>(A, auto taps) {
    launch<sample_cells_kernel<A, decltype(taps)::value>>(context, teams.shape(), p, teams);
  });
}

TR_KERNEL(SpreadSamples) {
  const Teams teams(p.sampler.source.pixels, p.sampler.channels);
  dispatch_sampler(p.sampler, [&]<class A>(A, auto taps) {
    launch<spread_samples_kernel<A, decltype(taps)::value>>(context, teams.shape(), p, teams);
  });
}

TR_KERNEL(AffineGrid) {
  const Teams teams(p.geometry.pixels, p.channels);
  dispatch_wide(p.dtype, [&]<class A>(A) {
    launch<affine_grid_kernel<A>>(context, teams.shape(), p, teams);
  });
}

}  // namespace torchragged
