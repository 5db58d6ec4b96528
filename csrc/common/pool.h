// Parameters and index logic of pooling.
#pragma once

#include "common/taps.h"

namespace torchragged {

struct Pooling {
  bool adaptive;
  Window window;
  const Window* windows;  // One per image, on the kernel's device; or null.
  bool count_include_pad;
  int64_t divisor;  // 0 to divide by each window's size.
};

template <class A>
struct PoolAxis {
  bool adaptive, count_include_pad;
  WindowAxis window;
  int32_t in, out;
  A fixed_weight;  // 0 to divide by the window's size.

  struct Span {
    int32_t begin, end;
    A weight;
  };

  TR_HD static int32_t scaled(int32_t index, int32_t times, int32_t over, bool round_up) {
    return static_cast<int32_t>((int64_t{index} * times + (round_up ? over - 1 : 0)) / over);
  }

  TR_HD Span span(int32_t o) const {
    int32_t begin, end, count;
    if (adaptive) {
      begin = scaled(o, in, out, false);
      end = scaled(o + 1, in, out, true);
      count = end - begin;
    } else {
      const int32_t start = o * window.stride - window.before, stop = start + window.span();
      begin = start >= 0 ? start
                         : start + divide_by_stride(window.dilation - 1 - start, window.dilation) *
                                       window.dilation;
      end = lesser(stop, in);
      count = count_include_pad ? lesser(stop, in + window.after) - start : end - begin;
    }
    return {begin, end, fixed_weight != 0 ? fixed_weight : 1 / static_cast<A>(count)};
  }

  template <class Visit>
  TR_HD void sources(int32_t o, Part part, const Visit& visit) const {
    const Span taps = span(o);
    const int32_t first = taps.begin + part.index * window.dilation;
    for (int32_t i = first; i < taps.end; i += part.count * window.dilation) visit(i, taps.weight);
  }

  template <class Visit>
  TR_HD void targets(int32_t i, Part part, const Visit& visit) const {
    const int32_t padded = i + window.before;
    int32_t begin, end;
    if (adaptive) {
      begin = scaled(i, out, in, false);
      end = scaled(i + 1, out, in, true);
    } else {
      begin = divide_by_stride(greater(padded - window.span() + window.stride, 0), window.stride);
      end = padded < 0 ? 0 : lesser(divide_by_stride(padded, window.stride) + 1, out);
    }
    for (int32_t o = begin + part.index; o < end; o += part.count) {
      if (window.dilation == 1 || (padded - o * window.stride) % window.dilation == 0) {
        visit(o, span(o).weight);
      }
    }
  }
};

template <class A>
struct PoolMap {
  static constexpr bool kManySources = true;
  Pooling pooling;
  A fixed_weights[2];

  explicit PoolMap(const Pooling& given)
      : pooling(given),
        fixed_weights{given.divisor ? 1 / static_cast<A>(given.divisor) : 0,
                      static_cast<A>(given.divisor != 0)} {}

  bool depends_on_image() const { return pooling.windows != nullptr; }

  TR_HD PoolAxis<A> axis(int32_t image, int dimension, int32_t in, int32_t out) const {
    Window window = pooling.window;
    if (pooling.windows) window = pooling.windows[image];
    return {pooling.adaptive,
            pooling.count_include_pad,
            dimension == 0 ? window.y : window.x,
            in,
            out,
            fixed_weights[dimension]};
  }
};

struct AvgPool {
  TR_PARAMS(AvgPool);
  Mapping mapping;
  Dtype dtype;
  Pooling pooling;
  bool transposed;
};

struct MaxPool {
  TR_PARAMS(MaxPool);
  Mapping mapping;
  Dtype dtype;
  Pooling pooling;
  int32_t* indices;
};

// Max pooling as the linear map that its indices make it.
struct MaxRoute {
  TR_PARAMS(MaxRoute);
  Mapping mapping;
  Dtype dtype;
  Pooling pooling;
  const int32_t* indices;
  bool transposed;
};

}  // namespace torchragged
