// Where the images lie in a packed [pixels, channels] buffer.
#pragma once

#include "common/kernel.h"

namespace torchragged {

// Row numbers, rounded up to any tile, fit 32 bits. Element offsets (row * channels) need 64.
constexpr int64_t kMaxPixels = 2'000'000'000;
constexpr int64_t kMaxImages = 1 << 24;
constexpr int64_t kMaxSide = 1 << 24;  // Coordinates are exact in float32.

// A volume is an Image whose `pixels` hold several slices of height x width.
struct alignas(16) Image {
  int32_t height, width;
  int32_t offset;  // The row of its first pixel.
  int32_t pixels;

  TR_HD int32_t depth() const { return pixels / (height * width); }  // Not of an empty one.
};

// Every image has a pixel, except under the ops of reduce.h. Both tables end with an empty image at
// row `pixels`.
struct Geometry {
  const Image* images;  // On the kernel's device.
  const Image* host;    // For planning a launch.
  int32_t count, pixels;

  // The image that holds a row.
  TR_HD int32_t find(int32_t row) const {
    int32_t low = 0, high = count - 1;
    while (low < high) {
      const int32_t middle = (low + high + 1) / 2;
      if (images[middle].offset <= row) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// A sliding window along one axis: output o reads inputs o * stride - before + tap * dilation.
// Padding may be negative. No field's magnitude, nor `span()`, exceeds kMaxSide.
struct WindowAxis {
  int32_t kernel, stride, dilation, before, after;

  TR_HD int32_t span() const { return (kernel - 1) * dilation + 1; }
};

struct Window {
  WindowAxis y, x;
  WindowAxis z = {.kernel = 1, .stride = 1, .dilation = 1, .before = 0, .after = 0};
};

}  // namespace torchragged
