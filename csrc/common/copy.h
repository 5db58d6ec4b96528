// The strided copy, which makes every rearrangement that is not a view.
#pragma once

#include <span>

#include "common/kernel.h"

namespace torchragged {

constexpr int kMaxCopyLoops = 16;

// `from` and `to` are the strides in the source and in the result.
struct CopyLoop {
  int64_t extent, from, to;

  bool is_run() const { return from == 1 && to == 1; }
};

// One row of a plan. It lies within both buffers and has at least one element. Its loops have
// extents above 1, cannot be merged, and come in the order of their `to`, which is positive.
struct CopyBox {
  int64_t from, to;  // Its first element in each buffer.
  int64_t elements_before, loops_before;
};

// Everything counts elements, and both tables are on the host.
struct StridedCopy {
  TR_PARAMS(StridedCopy);
  const void* source;
  void* result;
  int32_t element_bytes;  // 1, 2, 4, 8 or 16.
  int64_t count;          // At least 1.
  const CopyBox* boxes;   // One more follows them, which holds the totals.
  const CopyLoop* loops;

  std::span<const CopyLoop> loops_of(int64_t box) const {
    return {loops + boxes[box].loops_before, loops + boxes[box + 1].loops_before};
  }
};

}  // namespace torchragged
