#include "common/rows.h"
#include "cpu/copy_planes.h"

namespace torchragged {

// All runs fill a tile of the result while it is in the cache.
TR_KERNEL(JoinColumns) {
  constexpr int64_t kTileBytes = 1 << 13, kBytesPerThread = 1 << 17;
  const int64_t tile = std::max<int64_t>(kTileBytes / p.width, kShortLoop);
  context.parallel_for(p.rows, ceil_div(kBytesPerThread, p.width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row += tile) {
      char* to = p.output + row * p.width;
      for (const ColumnRun& run : std::span(p.runs, p.count)) {
        const Plane plane{
            .a = {.extent = std::min(tile, end - row), .from = run.row_stride, .to = p.width},
            .b = {.extent = 1, .from = 0, .to = 0},
            .cell = run.width};
        choose_cell_copy(run.width)(run.source + row * run.row_stride, to, plane);
        to += run.width;
      }
    }
  });
}

}  // namespace torchragged
