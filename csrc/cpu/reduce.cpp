#include "cpu/columns.h"
// The kernels come after the loops that they run on.
#include "common/reduce_kernels.h"

namespace torchragged {

TR_KERNEL(ImageExpand) {
  // Copies double in length up to this, and so read what the cache still holds.
  constexpr int64_t kLongestCopy = 4096;
  const int64_t row_bytes = p.row_bytes;
  const int64_t grain = row_grain(ceil_div<int64_t>(row_bytes, sizeof(float)));
  context.parallel_for(p.geometry.pixels, grain, [&](int64_t begin, int64_t end) {
    for_each_span(p.geometry, begin, end, [&](int32_t image, int32_t first, int32_t last) {
      if (first == last) return;
      const int64_t row = int64_t{p.geometry.images[image].offset} + first;
      char* rows = static_cast<char*>(p.output) + row * row_bytes;
      std::memcpy(rows, static_cast<const char*>(p.values) + image * row_bytes, row_bytes);
      const int64_t bytes = (last - first) * row_bytes;
      for (int64_t done = row_bytes, piece = row_bytes; done < bytes; done += piece) {
        if (done <= kLongestCopy) piece = done;
        std::memcpy(rows + done, rows, std::min(piece, bytes - done));
      }
    });
  });
}

}  // namespace torchragged
