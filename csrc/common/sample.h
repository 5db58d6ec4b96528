// Reading images and volumes at the points of a grid, as `grid_sample` does.
//
// A sample is linear in the input, and so is each of its derivatives by the point's coordinates.
// So one map, its transpose and `orders` make up the derivatives of every order.
#pragma once

#include <cmath>

#include "common/taps.h"

namespace torchragged {

// Both in the order of torch's own codes.
enum class SampleMode : int32_t { kLinear, kNearest, kCubic, kCount };
enum class SamplePadding : int32_t { kZeros, kBorder, kReflection, kCount };

// Axes are counted as a grid lists them: x, y and for volumes z.
struct Sampler {
  Geometry source;  // No image is empty.
  Geometry points;  // Any number for each image.
  int32_t channels, axes;
  Dtype dtype;  // Of the input. The grid and every other buffer are of its accumulator's type.
  SampleMode mode;
  SamplePadding padding;
  bool align_corners;
  int32_t orders[3];  // How often the samples are differentiated along each axis.
  const void* grid;   // [points, axes], from -1 to 1 across an image.
};

// The taps along one axis of a point, or of a vector of them. A tap that reads zero is at -1.
template <class V, int kTaps>
struct PointTaps {
  V pixel[kTaps], weight[kTaps];
};

template <class V, class Function>
TR_HD V each_lane(V values, const Function& function) {
  if constexpr (std::is_arithmetic_v<V>) {
    return function(values);
  } else {
    for (size_t lane = 0; lane < sizeof(V) / sizeof(values[0]); ++lane) {
      values[lane] = function(values[lane]);
    }
    return values;
  }
}

// Nearest with 1 tap, linear with 2 and cubic with 4. Positions are rounded as in torch's CPU
// kernel for images, since at a pixel's center the rounding decides which slope a point has.
template <class A, int kTaps>
struct SampleAxis {
  SamplePadding padding;
  int32_t order;
  bool is_of_volume;
  A last;        // The last pixel's position.
  A low, scale;  // The position of -1, and the pixels in one unit of the grid.
  // Each tap's weight, as a polynomial in the position's fraction from the constant term up.
  A terms[kTaps][kTaps];

  TR_HD SampleAxis(const Sampler& sampler, int32_t length, int32_t derivatives)
      : padding(sampler.padding),
        order(derivatives),
        is_of_volume(sampler.axes == 3),
        last(static_cast<A>(length - 1)),
        low(sampler.align_corners ? A(0) : A(-0.5)),
        scale(static_cast<A>(length - sampler.align_corners) / 2) {
    constexpr A kLinear[2][2] = {{1, -1}, {0, 1}};
    // Keys' cubic convolution, with PyTorch's constant of -0.75.
    constexpr A kCubic[4][4] = {
        {0, -0.75, 1.5, -0.75}, {1, 0, -2.25, 1.25}, {0, 0.75, 1.5, -1.25}, {0, 0, -0.75, 0.75}};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
      for (int power = 0; power < kTaps; ++power) {
        terms[tap][power] = kTaps == 4 ? kCubic[tap][power] : kLinear[tap % 2][power % 2];
      }
    }
#pragma unroll 1
    for (int32_t round = 0; round < order; ++round) differentiate();
  }

  TR_HD void differentiate() {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
      for (int power = 1; power < kTaps; ++power) {
        terms[tap][power - 1] = terms[tap][power] * A(power) * scale;
      }
      terms[tap][kTaps - 1] = 0;
    }
  }

  template <class V>
  struct Padded {
    V position;
    V slope;  // By the position before padding: 1, -1 or 0.
  };

  // Unless the padding is zeros, the position ends within the image, even if it is a NaN.
  template <class V>
  TR_HD Padded<V> padded(V position) const {
    const V zero{};
    V slope = zero + 1;
    if (padding == SamplePadding::kZeros) return {position, slope};
    if (padding == SamplePadding::kReflection) {
      const A period = 4 * scale;
      const V distance = greater(position - low, low - position);
      const V rounds = each_lane(distance / period, [](A x) { return std::trunc(x); });
      const V forward = distance - rounds * period, back = period - forward;
      slope = (position < low) != (back < forward) ? -slope : slope;
      position = lesser(forward, back) + low;
    }
    slope = (position > 0) & (position < last) ? slope : zero;
    return {lesser(position > 0 ? position : zero, zero + last), slope};
  }

  template <class V>
  TR_HD PointTaps<V, kTaps> taps(V coordinate) const {
    const V zero{}, position = (coordinate + 1) * scale + low;
    // The cubic pads its taps, and the others their position.
    const Padded<V> at = kTaps == 4 ? Padded<V>{position, zero + 1} : padded(position);
    const V whole =
        each_lane(at.position, [](A x) { return kTaps == 1 ? std::rint(x) : std::floor(x); });
    V fraction = at.position - whole;
    // As in torch, a point that is not finite reads NaN beside an image and 0 beside a volume.
    if (is_of_volume) fraction = fraction <= 1 ? fraction : zero;
    PointTaps<V, kTaps> result;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      V pixel = whole + A(kTaps == 4 ? tap - 1 : tap), weight = zero + terms[tap][kTaps - 1];
      if (kTaps == 4) pixel = padded(pixel).position;
      result.pixel[tap] = (pixel >= 0) & (pixel <= last) ? pixel : zero - 1;
#pragma unroll
      for (int power = kTaps - 2; power >= 0; --power) {
        weight = weight * fraction + terms[tap][power];
      }
      if (order > 0) weight *= order % 2 ? at.slope : at.slope * at.slope;
      result.weight[tap] = weight;
    }
    return result;
  }
};

TR_HD int32_t length_along(const Image& image, int axis) {
  return axis == 0 ? image.width : axis == 1 ? image.height : image.depth();
}

// Calls body(A{}, taps) for the accumulator's type and the taps along an axis.
template <class Body>
void dispatch_sampler(const Sampler& sampler, const Body& body) {
  const auto by_mode = [&](auto wide) {
    if (sampler.mode == SampleMode::kNearest) return body(wide, std::integral_constant<int, 1>{});
    if (sampler.mode == SampleMode::kLinear) return body(wide, std::integral_constant<int, 2>{});
    body(wide, std::integral_constant<int, 4>{});
  };
  sampler.dtype == Dtype::kFloat64 ? by_mode(double{}) : by_mode(float{});
}

struct Sample {
  TR_PARAMS(Sample);
  Sampler sampler;
  const void* input;  // [source pixels, channels]
  void* output;       // [points, channels]
};

// The gradient of the grid, in the modes that have one.
struct SampleSlopes {
  TR_PARAMS(SampleSlopes);
  Sampler sampler;
  const void* input;
  const void* grad;  // [points, channels]
  void* output;      // [points, axes]
};

// For CUDA only. A point's cell is the row of the corner at which its taps start, or kNoCell.
struct SampleCells {
  TR_PARAMS(SampleCells);
  static constexpr int32_t kNoCell = INT32_MAX;
  Sampler sampler;
  int32_t* cells;
};

// The transpose of Sample. Each pixel adds up its points in a fixed order.
struct SpreadSamples {
  TR_PARAMS(SpreadSamples);
  Sampler sampler;
  const void* grad;  // [points, channels]
  void* output;      // [source pixels, channels]
  // For CUDA only: the cells in stable order, and the point that each belongs to.
  const int32_t* cells;
  const int64_t* order;
};

// Each pixel gets its image's matrix times (x, y, z if there is one, 1).
struct AffineGrid {
  TR_PARAMS(AffineGrid);
  enum class Units : int32_t { kEdges, kCorners, kPixels, kCount };

  Geometry geometry;
  int32_t axes, channels;
  Dtype dtype;           // float32 or float64.
  Units units;           // Whether -1 and 1 are an image's edges or the centers of its corners.
  const void* matrices;  // [images, channels, axes + 1]
  void* output;          // [pixels, channels]

  // Rounded as by torch.linspace, from the nearer end.
  template <class A>
  TR_HD A coordinate(int32_t index, int32_t length) const {
    if (units == Units::kPixels || length == 1) return static_cast<A>(index);
    const auto steps = static_cast<A>(length - 1);
    const A step = 2 / steps;
    const A place = index < length / 2 ? step * static_cast<A>(index) - 1
                                       : 1 - step * static_cast<A>(length - 1 - index);
    return units == Units::kCorners ? place : place * steps / static_cast<A>(length);
  }
};

}  // namespace torchragged
