// Parameters and index logic of resizing, reframing and pixel shuffles.
#pragma once

#include <cmath>

#include "common/taps.h"

namespace torchragged {

// Both in the order of their names in python/torchragged/_ops/resample.py.
enum class Interpolation : int32_t {
  kNearest,
  kNearestExact,
  kBilinear,
  kBicubic,
  kAntialiasedBilinear,
  kAntialiasedBicubic,
  kAntialiasedLanczos,
  kCount
};
enum class Border : int32_t { kConstant, kReflect, kReplicate, kCircular, kCount };

// The first o in [0, out] for which the rising function `reach` is at least i.
template <class Reach>
TR_HD int32_t first_reaching(int32_t i, float guess, int32_t out, const Reach& reach) {
  auto o = static_cast<int32_t>(guess > 0 ? lesser(guess, static_cast<float>(out)) : 0);
  while (o > 0 && reach(o - 1) >= i) --o;
  while (o < out && reach(o) < i) ++o;
  return o;
}

// PyTorch picks the pixel in float32, whatever the element type.
struct NearestAxis {
  int32_t in, out;
  float step, half;

  TR_HD int32_t source(int32_t o) const {
    const float position = (static_cast<float>(o) + half) * step;
    return static_cast<int32_t>(lesser(position, static_cast<float>(in - 1)));
  }

  template <class Visit>
  TR_HD void targets(int32_t i, Part part, const Visit& visit) const {
    const auto reach = [&](int32_t o) { return source(o); };
    const int32_t begin = first_reaching(i, static_cast<float>(i) / step, out, reach);
    for (int32_t o = begin + part.index; o < out && source(o) == i; o += part.count) visit(o, 1.f);
  }
};

struct NearestMap {
  bool exact;
  float steps[2];  // Input pixels per output pixel, or 0 to take the ratio of the sizes.

  bool depends_on_image() const { return false; }

  TR_HD NearestAxis axis(int32_t /*image*/, int dimension, int32_t in, int32_t out) const {
    // Plain "nearest" ignores the scale that it is given where a side stays or doubles.
    const bool by_size = steps[dimension] == 0 || (!exact && (out == in || out == 2 * in));
    const float ratio = static_cast<float>(in) / static_cast<float>(out);
    return {in, out, by_size ? ratio : steps[dimension], exact ? 0.5f : 0.f};
  }
};

// Linear with 2 taps, cubic with 4. Taps beyond the image read its edge.
template <class A, int kTaps>
struct InterpolationAxis {
  int32_t in, out;
  A step, half;

  struct Position {
    int32_t first;  // The first tap.
    A fraction;
  };

  TR_HD Position position(int32_t o) const {
    A real = step * (static_cast<A>(o) + half) - half;
    if (kTaps == 2) real = greater(real, A(0));
    const A whole = lesser<A>(std::floor(real), static_cast<A>(in - 1));
    return {static_cast<int32_t>(whole) - (kTaps / 2 - 1), lesser(real - whole, A(1))};
  }

  // A tap of weight 0 would spread a NaN, which PyTorch's "bilinear" does not do here.
  TR_HD bool is_identity() const { return kTaps == 2 && in == out; }

  TR_HD int32_t inside(int32_t i) const { return greater(lesser(i, in - 1), 0); }

  TR_HD static A weight(int tap, A fraction) {
    if (kTaps == 2) return tap == 0 ? 1 - fraction : fraction;
    constexpr A kA = -0.75;  // Keys' cubic convolution, with PyTorch's constant.
    const A d = tap < 2 ? fraction + A(1 - tap) : A(tap - 1) - fraction;
    if (tap == 1 || tap == 2) return ((kA + 2) * d - (kA + 3)) * d * d + 1;
    return ((kA * d - 5 * kA) * d + 8 * kA) * d - 4 * kA;
  }

  template <class Visit>
  TR_HD void sources(int32_t o, Part /*part*/, const Visit& visit) const {
    if (is_identity()) return visit(o, A(1));
    const Position at = position(o);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) visit(inside(at.first + tap), weight(tap, at.fraction));
  }

  template <class Visit>
  TR_HD void targets(int32_t i, Part part, const Visit& visit) const {
    if (is_identity()) {
      if (part.index == 0) visit(i, A(1));
      return;
    }
    const auto reach = [&](int32_t o) { return position(o).first + kTaps - 1; };
    const auto guess = static_cast<float>((A(i) - A(kTaps) / 2 + half) / step - half);
    for (int32_t o = first_reaching(i, guess, out, reach) + part.index; o < out; o += part.count) {
      const Position at = position(o);
      if (at.first > i) break;
      A sum = 0;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        sum += inside(at.first + tap) == i ? weight(tap, at.fraction) : 0;
      }
      visit(o, sum);
    }
  }
};

template <class A, int kTaps>
struct InterpolationMap {
  static constexpr bool kManySources = false;
  bool align_corners;
  A steps[2];  // As in NearestMap.

  bool depends_on_image() const { return false; }

  TR_HD InterpolationAxis<A, kTaps> axis(int32_t /*image*/, int dimension, int32_t in,
                                         int32_t out) const {
    if (align_corners) return {in, out, out > 1 ? A(in - 1) / A(out - 1) : 0, 0};
    // "bilinear" ignores the scale that it is given where a side stays.
    const bool by_size = steps[dimension] == 0 || (kTaps == 2 && out == in);
    return {in, out, by_size ? A(in) / A(out) : steps[dimension], A(0.5)};
  }
};

// Lanczos's filter of three lobes, within them.
template <class A>
TR_HD A lanczos(A distance) {
  constexpr A kPi = 3.14159265358979323846;
#ifdef __CUDA_ARCH__
  const A third = sinpi(distance / 3);  // Unlike sin, it needs no local memory.
#else
  const A third = std::sin(distance * (kPi / 3));
#endif
  const A ratio = distance == 0 ? A(1) : third / (distance * (kPi / 3));
  return ratio * ratio * (1 - A(4) / 3 * third * third);
}

// A tent, a cubic or Lanczos's filter, which widens by as much as the image shrinks. Taps beyond
// the image are left out, and the others' weights add up to 1.
template <class A>
struct AntialiasAxis {
  int32_t in, out;
  A step, spacing;  // Input pixels per output pixel, and the filter's units per input pixel.
  int32_t radius;   // In the filter's units: 1 for the tent, 2 for the cubic, 3 for Lanczos.

  TR_HD A center(int32_t o) const { return step * (static_cast<A>(o) + A(0.5)); }

  // The first input that lies more than so many of the filter's units after the center.
  TR_HD int32_t beyond(A middle, int32_t units) const {
    const A place = middle + static_cast<A>(units) * greater(step, A(1)) + A(0.5);
    return static_cast<int32_t>(lesser(greater(place, A(0)), static_cast<A>(in)));
  }

  TR_HD A distance(A i, A middle) const {
    const A signed_distance = (i - middle + A(0.5)) * spacing;
    return greater(signed_distance, -signed_distance);
  }

  // The cubic is Keys', with the constant -0.5.
  TR_HD A filter(A d) const {
    if (radius == 1) return greater(1 - d, A(0));
    if (radius == 3) return d < 3 ? lanczos(d) : 0;
    if (d < 1) return (A(1.5) * d - A(2.5)) * d * d + 1;
    return d < 2 ? (1 - d) * (2 - d) * (2 - d) / 2 : 0;
  }

  // One over the sum of an output's weights. Within each unit the tent or the cubic is one
  // polynomial, whose mean over even steps follows from its value and curvature in their middle.
  TR_HD A normalizer(A middle) const {
    A total = 0;
    if (radius == 3) {
#pragma unroll 1
      for (int32_t i = beyond(middle, -radius), end = beyond(middle, radius); i < end; ++i) {
        total += filter(distance(static_cast<A>(i), middle));
      }
      return total != 0 ? 1 / total : 0;
    }
    for (int32_t unit = -radius; unit < radius; ++unit) {
      const int32_t begin = beyond(middle, unit);
      const auto count = static_cast<A>(beyond(middle, unit + 1) - begin);
      const A d = distance(static_cast<A>(begin), middle - (count - 1) / 2);
      const A curvature = radius == 1 ? 0 : d < 1 ? 9 * d - 5 : 5 - 3 * d;
      total += count * (filter(d) + curvature * (count * count - 1) * spacing * spacing / 24);
    }
    return total != 0 ? 1 / total : 0;
  }

  template <class Visit>
  TR_HD void sources(int32_t o, Part part, const Visit& visit) const {
    if (in == out) return part.index == 0 ? visit(o, A(1)) : void();
    const A middle = center(o), scale = normalizer(middle);
    const int32_t end = beyond(middle, radius);
    for (int32_t i = beyond(middle, -radius) + part.index; i < end; i += part.count) {
      visit(i, scale * filter(distance(static_cast<A>(i), middle)));
    }
  }

  template <class Visit>
  TR_HD void targets(int32_t i, Part part, const Visit& visit) const {
    if (in == out) return part.index == 0 ? visit(i, A(1)) : void();
    const auto reach = [&](int32_t o) { return beyond(center(o), radius) - 1; };
    const auto guess = static_cast<float>((A(i) - A(radius) / spacing) / step);
    for (int32_t o = first_reaching(i, guess, out, reach) + part.index; o < out; o += part.count) {
      const A middle = center(o);
      if (beyond(middle, -radius) > i) break;
      visit(o, normalizer(middle) * filter(distance(static_cast<A>(i), middle)));
    }
  }
};

template <class A>
struct AntialiasMap {
  static constexpr bool kManySources = true;
  bool align_corners;
  int32_t radius;
  A steps[2];  // As in NearestMap.

  bool depends_on_image() const { return false; }

  TR_HD AntialiasAxis<A> axis(int32_t /*image*/, int dimension, int32_t in, int32_t out) const {
    A step = steps[dimension] == 0 ? A(in) / A(out) : steps[dimension];
    if (align_corners) step = out > 1 ? A(in - 1) / A(out - 1) : 0;
    return {in, out, step, 1 / greater(step, A(1)), radius};
  }
};

struct Origin {
  int32_t at[2];

  bool operator==(const Origin&) const = default;
};

// Output o shows position origin + o * step. The op layer has checked that positions stay within
// kMaxPosition, and under reflection and wrapping within one image's length of the image.
struct FrameAxis {
  static constexpr int64_t kMaxPosition = 1 << 28;
  int32_t in, out, origin, step;
  Border border;

  TR_HD int32_t source(int32_t o) const {
    const int32_t position = origin + o * step;
    if (position >= 0 && position < in) return position;
    switch (border) {
      case Border::kReflect:
        return position < 0 ? -position : 2 * (in - 1) - position;
      case Border::kReplicate:
        return position < 0 ? 0 : in - 1;
      case Border::kCircular:
        return position < 0 ? position + in : position - in;
      default:
        return -1;
    }
  }

  template <class Visit>
  TR_HD void targets(int32_t i, Part part, const Visit& visit) const {
    // Up to three stretches of positions show pixel i: before, within and after the image.
    const bool mirrored = border == Border::kReflect, wrapped = border == Border::kCircular;
    const int sides = mirrored || wrapped;
    for (int side = -sides; side <= sides; ++side) {
      int32_t low = wrapped || side == 0 ? i + side * in : (side + 1) * (in - 1) - i, high = low;
      if (side != 0 && low == i) continue;
      if (border == Border::kReplicate && i == 0) low = -kMaxPosition;
      if (border == Border::kReplicate && i == in - 1) high = kMaxPosition;
      const int32_t near = step > 0 ? low - origin : origin - high;
      const int32_t far = step > 0 ? high - origin : origin - low, stride = step > 0 ? step : -step;
      const int32_t end = far < 0 ? 0 : lesser(divide_by_stride(far, stride) + 1, out);
      const int32_t begin = divide_by_stride(greater(near, 0) + stride - 1, stride);
      for (int32_t o = begin + part.index; o < end; o += part.count) visit(o, 1.f);
    }
  }
};

struct FrameMap {
  Origin origin;
  const Origin* origins;  // One per image, on the kernel's device; or null.
  int32_t steps[2];
  Border border;

  bool depends_on_image() const { return origins != nullptr; }

  TR_HD FrameAxis axis(int32_t image, int dimension, int32_t in, int32_t out) const {
    return {in, out, origins ? origins[image].at[dimension] : origin.at[dimension],
            steps[dimension], border};
  }
};

// In these two, `dtype` matters only where elements are added, and `element` where they are copied.
struct Resize {
  TR_PARAMS(Resize);
  Mapping mapping;
  Dtype dtype;
  AnyElement element;
  Interpolation mode;
  bool align_corners, transposed;
  double steps[2];
};

struct Reframe {
  TR_PARAMS(Reframe);
  Mapping mapping;
  Dtype dtype;
  AnyElement element;  // The fill.
  FrameMap map;
  bool transposed;
};

// Channel (c * factor + i) * factor + j of a coarse pixel is channel c of the fine pixel in row i
// and column j of its square.
struct PixelShuffle {
  TR_PARAMS(PixelShuffle);
  Geometry coarse, fine;
  int32_t fine_channels, factor, element_size;
  bool to_fine;
  const void* input;
  void* output;

  // The row of the first fine pixel in the square of a coarse pixel, given its row in its image.
  TR_HD int64_t square(const Image& image, int32_t row) const {
    const int32_t column = row % image.width;
    return (int64_t{image.offset} + row - column) * factor * factor + int64_t{column} * factor;
  }
};

}  // namespace torchragged
