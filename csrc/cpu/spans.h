// What the memory-bound loops share: threads take equal spans of rows whatever the images' sizes.
#pragma once

#include <algorithm>

#include "common/geometry.h"
#include "cpu/elements.h"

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

}  // namespace torchragged
