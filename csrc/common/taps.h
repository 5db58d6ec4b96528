// Ops in which each output pixel reads a grid of input pixels: some rows times some columns.
//
// An op is a `Map`, whose `axis(image, dimension, in, out)` gives the index logic for the rows
// (dimension 0) or the columns of one image. Unless it `depends_on_image()`, equal lengths give
// equal axes. An axis has
//   sources(o, part, visit)  calls visit(i, weight) for the inputs i that output o reads;
//   targets(i, part, visit)  calls visit(o, weight) for the outputs o that read input i;
//   source(o)                if it only copies: the one input, or -1 for the fill.
// So a gradient gathers just as the op does, and needs no atomics. Each back end defines the loops
// declared here.
#pragma once

#include "common/geometry.h"
#include "common/scalar.h"

namespace torchragged {

// Buffers are contiguous [pixels, channels], aligned to one element only.
struct Mapping {
  Geometry source, target;  // Of `input` and of `output`.
  int32_t channels;
  const void* input;
  void* output;
};

// The bytes of one element of any type.
struct AnyElement {
  alignas(16) unsigned char bytes[16];
  int32_t size;
};

// Every `count`-th tap from the `index`-th on, so that threads can share a large window. A map says
// by kManySources whether `sources` can be long; if not, that ignores the part.
struct Part {
  int32_t index = 0, count = 1;
};

// The map that takes the gradient of Map's output to that of its input.
template <class Map>
struct Transposed {
  template <class Inner>
  struct Axis {
    Inner inner;

    template <class Visit>
    TR_HD void sources(int32_t o, Part part, const Visit& visit) const {
      inner.targets(o, part, visit);
    }
  };

  static constexpr bool kManySources = true;
  Map map;

  bool depends_on_image() const { return map.depends_on_image(); }

  TR_HD auto axis(int32_t image, int dimension, int32_t in, int32_t out) const {
    return Axis<decltype(map.axis(0, 0, 0, 0))>{map.axis(image, dimension, out, in)};
  }
};

// Each output is the weighted sum of its taps, in the type A.
template <class A, class Map>
void sum_taps(Context& context, const Mapping& mapping, Dtype dtype, const Map& map);

// Each output is a copy of its one tap, or `fill`, which also gives the size of an element.
template <class Map>
void copy_taps(Context& context, const Mapping& mapping, const AnyElement& fill, const Map& map);

// Each output is the largest of its taps. Unless `indices` is null, it gets that tap's row within
// its image, or -1 if there are no taps. The order of channels in `indices` is the back end's own,
// unless there is one output for each image or the elements have 32 bits or more.
template <class Map>
void max_taps(Context& context, const Mapping& mapping, Dtype dtype, const Map& map,
              int32_t* indices);

// Each output is the sum of the taps that `indices` joins it to. They are those of `max_taps`, so
// they lie beside the output, or if kTransposed beside the input.
template <bool kTransposed, class Map>
void route_taps(Context& context, const Mapping& mapping, Dtype dtype, const Map& map,
                const int32_t* indices);

// A float32 sum moves to a second accumulator after so many taps, so that its error does not grow
// with its length.
constexpr int kTapsInRun = 16;

// Moves into `total` as much of `run` as it can hold, for numbers or vectors. Their sum stays.
template <class V>
TR_HD void carry(V& total, V& run) {
  const V sum = total + run, rest = run - (sum - total);
  run = sum * 0 == 0 ? rest : V{};  // Beside an infinity the rest is NaN.
  total = sum;
}

// PyTorch's rule, for numbers or vectors in row-major order: the first maximum or the last NaN.
template <class V>
TR_HD auto replaces_maximum(V value, V best) {
  return (value > best) | (value != value);  // NOLINT(misc-redundant-expression): a NaN test.
}

// Of a value that is not negative. Division is slow, and nearly every stride is 1 or 2.
TR_HD int32_t divide_by_stride(int32_t value, int32_t stride) {
  return stride <= 2 ? value >> (stride - 1) : value / stride;
}

template <class T>
TR_HD T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TR_HD T greater(T a, T b) {
  return a < b ? b : a;
}

}  // namespace torchragged
