// Resizing uint8 on the CPU, with the roundings of torch's own kernel and of Pillow's.
#pragma once

#include "common/taps.h"

namespace torchragged {

struct ResizeBytes {
  TR_PARAMS(ResizeBytes);
  Mapping mapping;
  int32_t radius;  // Of the filter: 1 for a tent, 2 for a cubic and 3 for Lanczos.
  bool antialias, align_corners;
  double steps[2];  // Input pixels per output pixel, or 0 to take the ratio of the sizes.
};

}  // namespace torchragged
