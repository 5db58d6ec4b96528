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

// The taps of a point along one axis. A tap that reads zero has the index -1.
template <class A, int kTaps>
struct PointTaps {
  int32_t index[kTaps];
  A weight[kTaps];
};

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

  struct Padded {
    A position;
    A slope;  // By the position before padding: 1, -1 or 0.
  };

  // Unless the padding is zeros, the position ends within the image, even if it is a NaN.
  TR_HD Padded padded(A position, SamplePadding how) const {
    A slope = 1;
    if (how == SamplePadding::kZeros) return {position, slope};
    if (how == SamplePadding::kReflection) {
      const A period = 4 * scale, distance = std::fabs(position - low);
      const A forward = distance - std::trunc(distance / period) * period, back = period - forward;
      slope = (position < low) != (back < forward) ? A(-1) : A(1);
      position = lesser(forward, back) + low;
    }
    const bool is_inside = (position > 0) & (position < last);
    return {lesser(position > 0 ? position : A(0), last), is_inside ? slope : A(0)};
  }

  TR_HD int32_t index_of(A whole) const {
    return static_cast<int32_t>((whole >= 0) & (whole <= last) ? whole : A(-1));
  }

  // `how` is the padding, which a vectorised loop needs as a constant.
  TR_HD PointTaps<A, kTaps> taps(A coordinate, SamplePadding how) const {
    PointTaps<A, kTaps> result;
    // The cubic pads its taps, and the others their position.
    const Padded at =
        padded((coordinate + 1) * scale + low, kTaps == 4 ? SamplePadding::kZeros : how);
    const A whole = kTaps == 1 ? std::rint(at.position) : std::floor(at.position);
    A fraction = at.position - whole;
    // As in torch, a point that is not finite reads NaN beside an image and 0 beside a volume.
    fraction = is_of_volume & !(fraction <= 1) ? A(0) : fraction;
    const A factor = order == 0 ? A(1) : order % 2 ? at.slope : at.slope * at.slope;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const A place = whole + A(tap - kTaps / 4);
      result.index[tap] = index_of(kTaps == 4 ? padded(place, how).position : place);
      A weight = terms[tap][kTaps - 1];
#pragma unroll
      for (int power = kTaps - 2; power >= 0; --power)
        weight = weight * fraction + terms[tap][power];
      result.weight[tap] = weight * factor;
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

// The gradient of the grid.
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
