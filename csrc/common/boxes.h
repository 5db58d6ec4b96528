// RoIAlign: a box is cut into bins, and each bin is the mean of a lattice of bilinear samples.
#pragma once

#include <cmath>

#include "common/taps.h"

namespace torchragged {

// Both axes of a box are counted as in an image's sizes: y, then x.
struct Boxes {
  static constexpr int32_t kFields = 5;  // The image, then x1, y1, x2 and y2.

  Geometry source;
  int32_t count, channels;
  Dtype dtype;  // Of the input. The boxes and every other buffer are of its accumulator's type.
  int32_t bins[2];
  int32_t samples;  // Along a bin's side, or 0 for as many as it has pixels.
  bool aligned;
  double scale;
  const void* fields;  // [count, kFields]

  // A box's image, or -1 if it names none or is not finite. Such a box gives NaN.
  template <class A>
  TR_HD int32_t image_of(const A* box) const {
    const auto factor = static_cast<A>(scale);
    const A extent = (box[3] * factor - box[1] * factor) + (box[4] * factor - box[2] * factor);
    const bool exists = box[0] >= 0 && box[0] < static_cast<A>(source.count);
    return exists && extent * 0 == 0 ? static_cast<int32_t>(box[0]) : -1;
  }
};

// One axis of a finite box. Only the samples within the image cost time, however large the box.
template <class A>
struct BoxAxis {
  static constexpr int32_t kMostSamples = 1 << 30;
  A start, bin_size;
  int32_t length, samples;

  TR_HD BoxAxis(const Boxes& boxes, const A* box, const Image& image, int dimension)
      : length(dimension == 0 ? image.height : image.width) {
    const A scale = static_cast<A>(boxes.scale), shift = boxes.aligned ? A(0.5) : A(0);
    start = box[2 - dimension] * scale - shift;
    const A size = box[4 - dimension] * scale - shift - start;
    bin_size = (boxes.aligned ? size : greater(size, A(1))) / static_cast<A>(boxes.bins[dimension]);
    const A wanted = lesser(bin_size > 0 ? std::ceil(bin_size) : A(0), A(kMostSamples));
    samples = boxes.samples > 0 ? boxes.samples : static_cast<int32_t>(wanted);
  }

  // It rises with the sample, also in a box whose corners are swapped.
  TR_HD A position(int32_t bin, int32_t sample) const {
    const auto place = static_cast<A>(bin_size < 0 ? samples - 1 - sample : sample) + A(0.5);
    return start + static_cast<A>(bin) * bin_size + place * bin_size / static_cast<A>(samples);
  }

  // Calls visit(pixel, weight) twice for each of a bin's samples from `low` to `high`.
  template <class Visit>
  TR_HD void taps_between(int32_t bin, A low, A high, const Visit& visit) const {
    int32_t sample = 0;
    for (int32_t end = samples; end - sample > 1;) {  // Ends at most one sample before `low`.
      const int32_t middle = sample + (end - sample) / 2;
      (position(bin, middle) < low ? sample : end) = middle;
    }
    for (; sample < samples; ++sample) {
      const A at = position(bin, sample);
      if (!(at <= high)) break;
      if (at < low) continue;
      const A inside = lesser(greater(at, A(0)), static_cast<A>(length - 1));
      const auto pixel = static_cast<int32_t>(inside);
      const A fraction = inside - static_cast<A>(pixel), share = 1 / static_cast<A>(samples);
      visit(pixel, (1 - fraction) * share);
      visit(lesser(pixel + 1, length - 1), fraction * share);
    }
  }

  // A sample up to one pixel outside reads the edge, and one farther out reads zero.
  template <class Visit>
  TR_HD void sources(int32_t bin, const Visit& visit) const {
    taps_between(bin, -1, static_cast<A>(length), visit);
  }

  TR_HD A weight(int32_t bin, int32_t pixel) const {
    A sum = 0;
    taps_between(bin, static_cast<A>(pixel - 1), static_cast<A>(pixel + 1),
                 [&](int32_t own, A part) { sum += own == pixel ? part : 0; });
    return sum;
  }

  // False only if a pixel has no weight in the bins [first, last).
  TR_HD bool may_reach(int32_t first, int32_t last, int32_t pixel) const {
    const A one = start + static_cast<A>(first) * bin_size;
    const A other = start + static_cast<A>(last) * bin_size;
    const A margin = 1 + (std::fabs(start) + std::fabs(other)) * A(1e-6);  // For their rounding.
    const auto at = static_cast<A>(pixel);
    return at >= lesser(one, other) - margin && at <= greater(one, other) + margin;
  }
};

struct PoolBoxes {
  TR_PARAMS(PoolBoxes);
  Boxes boxes;
  const void* input;  // [source pixels, channels]
  void* output;       // [boxes, bins, bins, channels]
};

// The transpose. Each pixel adds up its boxes in a fixed order.
struct SpreadBoxes {
  TR_PARAMS(SpreadBoxes);
  Boxes boxes;
  const void* grad;
  void* output;
  const int64_t* order;  // For CUDA only: the boxes in stable order of their first field.
};

}  // namespace torchragged
