// What the memory-bound loops share: threads take equal spans of rows whatever the images' sizes,
// and 16-bit elements pass through small float buffers, so that each loop is compiled only twice.
#pragma once

#include <algorithm>

#include "common/geometry.h"
#include "common/scalar.h"

namespace torchragged {

// Waking a thread for fewer elements than this costs more than it saves.
constexpr int64_t kElementsPerThread = 1 << 15;

inline int64_t row_grain(int64_t elements_per_row) {
  return ceil_div(kElementsPerThread, elements_per_row);
}

// Calls body(image, first, last) for each image's part of the rows [begin, end), which it counts
// from the image's start.
template <class Body>
void for_each_span(const Geometry& geometry, int64_t begin, int64_t end, const Body& body) {
  for (int32_t index = geometry.find(begin); geometry.images[index].offset < end; ++index) {
    const Image& image = geometry.images[index];
    body(index, static_cast<int32_t>(std::max<int64_t>(begin - image.offset, 0)),
         static_cast<int32_t>(std::min<int64_t>(end - image.offset, image.pixels)));
  }
}

// The processor's own prefetcher falls behind a loop that reads several places at once.
constexpr int64_t kPrefetchBytes = 3072;

TR_HD void prefetch(const void* base, int64_t start, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += 64)
    __builtin_prefetch(static_cast<const char*>(base) + start + byte);
}

inline bool is_narrow(Dtype dtype) { return dtype == Dtype::kFloat16 || dtype == Dtype::kBFloat16; }

// Both take 16-bit types only.
void widen(const void* data, Dtype dtype, int64_t start, int64_t count, float* wide);
void narrow(const float* wide, void* data, Dtype dtype, int64_t start, int64_t count);

// `count` elements from `start` on: where they lie, or else widened into `buffer`.
template <class A>
const A* read_wide(const void* data, Dtype dtype, int64_t start, int64_t count, A* buffer) {
  if constexpr (std::is_same_v<A, float>) {
    if (is_narrow(dtype)) {
      widen(data, dtype, start, count, buffer);
      return buffer;
    }
  }
  return static_cast<const A*>(data) + start;
}

template <class A>
void write_wide(const A* wide, void* data, Dtype dtype, int64_t start, int64_t count) {
  if constexpr (std::is_same_v<A, float>) {
    if (is_narrow(dtype)) return narrow(wide, data, dtype, start, count);
  }
  std::copy_n(wide, count, static_cast<A*>(data) + start);
}

}  // namespace torchragged
