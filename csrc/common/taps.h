// Ops in which each output pixel reads a grid of input pixels: some rows times some columns.
//
// An op is a `Map`, whose `axis(image, dimension, in, out)` gives the index logic for the rows
// (dimension 0) or the columns of one image. An axis has
//   sources(o, visit)   calls visit(i, weight) for each input i that output o reads;
//   targets(i, visit)   calls visit(o, weight) for each output o that reads input i;
//   source(o)           if it only copies: the one input, or -1 for the fill.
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

// The map that takes the gradient of Map's output to that of its input.
template <class Map>
struct Transposed {
  template <class Inner>
  struct Axis {
    Inner inner;

    template <class Visit>
    TR_HD void sources(int32_t o, const Visit& visit) const {
      inner.targets(o, visit);
    }
  };

  Map map;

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
// its image, or -1 if there are no taps.
template <class Map>
void max_taps(Context& context, const Mapping& mapping, Dtype dtype, const Map& map,
              int32_t* indices);

// Each output is the sum of the taps that `indices` joins it to. They are those of `max_taps`, so
// they lie beside the output, or if kTransposed beside the input.
template <bool kTransposed, class Map>
void route_taps(Context& context, const Mapping& mapping, Dtype dtype, const Map& map,
                const int32_t* indices);

// PyTorch's rule, for numbers or vectors in row-major order: the first maximum or the last NaN.
template <class V>
TR_HD auto replaces_maximum(V value, V best) {
  return (value > best) | (value != value);  // NOLINT(misc-redundant-expression): a NaN test.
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
