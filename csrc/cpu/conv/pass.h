// The forward pass and the input gradient in one form, and what all convolution paths share.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "common/conv.h"
#include "cpu/elements.h"
#include "cpu/simd.h"

namespace torchragged::conv {

// Output origin + i * step reads the inputs start + i * stride + tap * dilation.
struct Axis {
  int64_t taps, dilation, start, stride, origin, step;
  int64_t weight_start, weight_step;  // Where the taps lie in the weight, in elements.
};

// The outputs that share their taps. Only a strided input gradient has more than one phase.
struct Phase {
  Axis z, y, x;

  int64_t taps() const { return z.taps * y.taps * x.taps; }
  // One output in so many is the phase's. More than any batch holds counts as that many.
  int64_t cell() const { return std::min(y.step * x.step, kMaxPixels) * z.step; }
  int64_t weight_offset(int64_t tap_z, int64_t tap_y, int64_t tap_x) const {
    return z.weight_start + tap_z * z.weight_step + y.weight_start + tap_y * y.weight_step +
           x.weight_start + tap_x * x.weight_step;
  }
};

// Reads `from` and writes `to`. For the input gradient, these are the layer's target and source.
struct Pass {
  Geometry from, to;
  std::vector<Phase> phases;
  bool same_sizes;
  bool has_gaps;                    // Some outputs belong to no phase, and get the bias alone.
  int64_t groups, inputs, outputs;  // Channels of one group.
  int64_t weight_group, weight_in, weight_out;  // Strides in elements.
  Dtype dtype;
  const void *input, *weight, *bias, *residual;
  const void* gate;  // If set, [images, channels] that multiply the input of a 1x1 pass.
  Activation activation;
  void* output;
  bool pooled;
  bool exact;        // No rounding may depend on where a pixel lies in the batch.
  const bool* only;  // If set, says for each image whether to compute it.

  int64_t in_channels() const { return groups * inputs; }
  int64_t out_channels() const { return groups * outputs; }

  // Whether each output pixel reads the input pixel of its own number, and no other.
  bool is_pointwise() const {
    const auto same = [](const Axis& axis) {
      return axis.taps == 1 && axis.start == 0 && axis.stride == 1 && axis.step == 1;
    };
    return same(phases[0].z) && same(phases[0].y) && same(phases[0].x) && same_sizes;
  }

  int64_t taps() const {
    int64_t total = 0;
    for (const Phase& phase : phases) total += phase.taps();
    return total;
  }
};

// The gradient of `pass`'s weight. The pass is a forward one, of which only the input is set.
struct WeightPass {
  Pass pass;
  const void* output_grad;
  void* weight_grad;
};

// A depthwise pass in float32, which may read the output of `expand` and feed the 1x1 `project`.
// Those two have one group. Only the first of the three has an input, and the last an output.
struct BandPass {
  const Pass& depthwise;
  const Pass *expand, *project;
  float* means;  // If set, gets each image's mean of the depthwise output.
};

template <class A>
void convolve_direct(Context& context, const Pass& pass);
template <class A>
void weight_grad_direct(Context& context, const WeightPass& p);

// Returns false for a layer that it has no loops for.
bool convolve_bands(Context& context, const BandPass& p);

// For float32 with few outputs in a group. Both return false to leave the pass to another path.
bool convolve_planes(Context& context, const Pass& pass);
bool weight_grad_planes(Context& context, const WeightPass& p);

// For float32 and the 16-bit types. Both return false to leave the pass to the direct path.
bool convolve_winograd(Context& context, const Pass& pass);
bool weight_grad_winograd(Context& context, const WeightPass& p);

constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// A pitch for rows of `count` elements that is an odd number of cache lines if they are long, so
// that a column does not crowd into a few of the cache's sets.
template <class A>
constexpr int64_t spaced(int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(A);
  return count <= 4 * kLine ? round_up(count, kLanes<A>)
                            : (ceil_div(count, kLine) / 2 * 2 + 1) * kLine;
}

template <class A, int kCount = kLanes<A>>
TR_HD A sum_lanes(Vector<A, kCount> value) {
  if constexpr (kCount == 1) {
    return value;
  } else {
    const auto halves = bit_cast<std::array<Vector<A, kCount / 2>, 2>>(value);
    return sum_lanes<A, kCount / 2>(halves[0] + halves[1]);
  }
}

// view_elements for the output's gradient, readable up to a whole number of vectors. What follows
// the elements is arbitrary, and reaches only sums that are never written.
template <class A>
TR_HD const A* view_grads(const WeightPass& p, int64_t offset, int64_t count, A* copy) {
  const bool fits = offset + round_up(count, kLanes<A>) <= p.pass.to.pixels * p.pass.out_channels();
  if (fits) return view_elements(p.pass.dtype, p.output_grad, offset, count, copy);
  read_elements(p.pass.dtype, p.output_grad, offset, count, copy);
  return copy;
}

// Fills `size` elements: `count` of the bias, if there is one, and then zeros.
template <class A>
void read_bias(const Pass& pass, int64_t channel, int64_t count, A* target, int64_t size) {
  std::fill_n(target, size, A(0));
  if (pass.bias) read_elements(pass.dtype, pass.bias, channel, count, target);
}

// Calls body(image, z, y, x_begin, x_end) for each piece of an image row within rows [begin, end).
template <class Body>
TR_HD void for_each_line(const Geometry& geometry, int64_t begin, int64_t end, const Body& body) {
  int32_t index = geometry.find(begin);
  const Image* image = &geometry.host[index];
  const int32_t inside = begin - image->offset, line = inside / image->width;
  int64_t z = line / image->height, y = line % image->height, x = inside % image->width;
  while (begin < end) {
    const int64_t count = std::min(image->width - x, end - begin);
    body(index, z, y, x, x + count);
    begin += count;
    x = 0;
    if (++y < image->height) continue;
    y = 0;
    ++z;
    if (begin == image->offset + image->pixels) {
      z = 0;
      image = &geometry.host[++index];
    }
  }
}

}  // namespace torchragged::conv
