// The size of a sliding window's output, against which the ops check the sizes that they are given.
#pragma once

#include "common/geometry.h"

namespace torchragged {

// Less than 1 if the window does not fit. `ceil_mode` adds a last window that overhangs the end,
// but drops one that would start in the padding.
inline int64_t output_size(const WindowAxis& axis, int64_t size, bool ceil_mode = false) {
  const int64_t overhang = ceil_mode ? axis.stride - 1 : 0;
  const int64_t room = size + axis.before + axis.after + overhang - axis.span();
  if (room < 0) return 0;
  const int64_t last = room / axis.stride;
  return ceil_mode && last * axis.stride >= size + axis.before ? last : last + 1;
}

}  // namespace torchragged
