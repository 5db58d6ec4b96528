// What the loops behind taps.h share: the walk over the output's rows, and vectors of channels.
#pragma once

#include "cpu/simd.h"
#include "cpu/spans.h"
#include "cpu/taps.h"

namespace torchragged {

template <class A, int kCount>
struct LanesOf {
  typedef A Type __attribute__((vector_size(kCount * sizeof(A))));
};

template <class A, int kCount>
using Lanes = typename LanesOf<A, kCount>::Type;

template <int kCount, class T>
TR_HD auto load_lanes(const T* from) {
  if constexpr (std::is_arithmetic_v<T>) {
    Lanes<T, kCount> lanes;
    memcpy(&lanes, from, sizeof(lanes));
    return lanes;
  } else {
    float values[kCount];
#pragma GCC unroll 1
    for (int lane = 0; lane < kCount; ++lane) values[lane] = static_cast<float>(from[lane]);
    return load_lanes<kCount>(values);
  }
}

template <class T, class V>
TR_HD void store_lanes(T* to, V lanes) {
  if constexpr (std::is_arithmetic_v<T>) {
    memcpy(to, &lanes, sizeof(lanes));
  } else {
    constexpr int kCount = sizeof(V) / sizeof(float);
    float values[kCount];
    store_lanes(values, lanes);
#pragma GCC unroll 1
    for (int lane = 0; lane < kCount; ++lane) to[lane] = T(values[lane]);
  }
}

// The pixels [first, last) of row y of an output image.
struct Strip {
  Image source, target;
  int32_t y, first, last;

  int64_t input_row(int32_t source_y) const {
    return source.offset + int64_t{source_y} * source.width;
  }
  int64_t output_row() const { return target.offset + int64_t{y} * target.width; }
};

// Makes a Worker(arguments...) per thread. For each image it lists the worker's `rows` and
// `columns`, calls `start()`, and then `run(strip)` for the strips in order.
template <class Worker, class List, class... Arguments>
void for_each_strip(Context& context, const Mapping& mapping, const Lister<List>& lister,
                    const Arguments&... arguments) {
  const int64_t pixels = mapping.target.pixels;
  const int64_t work = ceil_div(pixels + mapping.source.pixels, 2 * pixels) * mapping.channels;
  context.parallel_for(pixels, row_grain(work), [&](int64_t begin, int64_t end) {
    Worker worker(mapping, arguments...);
    for_each_span(mapping.target, begin, end, [&](int32_t image, int32_t first, int32_t last) {
      const Image &source = mapping.source.images[image], &target = mapping.target.images[image];
      lister(image, 0, source.height, target.height, worker.rows);
      lister(image, 1, source.width, target.width, worker.columns);
      worker.start();
      for (int32_t y = first / target.width, row = y * target.width; row < last;
           ++y, row += target.width) {
        worker.run(
            {source, target, y, std::max(first - row, 0), std::min(last - row, target.width)});
      }
    });
  });
}

}  // namespace torchragged
