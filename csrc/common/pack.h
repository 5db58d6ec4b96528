// Copying separate host images or volumes, of any strides, into one packed buffer.
#pragma once

#include "common/geometry.h"

namespace torchragged {

// Strides count elements.
struct LooseImage {
  const void* data;
  int64_t channel_stride, slice_stride, row_stride, column_stride;
};

struct PackImages {
  TR_PARAMS(PackImages);
  Geometry geometry;
  int32_t channels;
  int32_t element_bytes;  // 1, 2, 4, 8 or 16.
  const LooseImage* images;
  void* packed;
};

}  // namespace torchragged
