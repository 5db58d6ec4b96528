// Patches of a layer with few outputs in a group, as a plane for each channel.
//
// Vectors along the channels would be mostly empty there. On planes they run along x.
#pragma once

#include "cpu/activations.h"
#include "cpu/conv/jobs.h"

namespace torchragged::conv::planes {

constexpr int kWidth = kLanes<float>;
constexpr int64_t kTileRows = 8;
constexpr int64_t kMostRows = 2 * kTileRows,
                  kMostColumns = kTileRows * kWidth * (kWidth < 16 ? 2 : 1);
constexpr int64_t kOutputPitch = kMostColumns + kWidth;
constexpr int64_t kOutputPlane = kMostRows * kOutputPitch + 16;

// Some of a phase's outputs, counted within the phase.
struct Patch {
  int32_t image;
  int64_t z, y, x, rows, columns;
};

// What both the pass and its weight gradient work out beforehand.
class Layout {
 public:
  // Whether planes are the best path. The option "conv_planes" decides if it is 1 or -1.
  static bool pays(const Context& context, const Pass& pass, bool weight_grad);

  Layout(Context& context, const Pass& given);
  Layout(const Layout&) = delete;

  // Calls body(patch) for the phase's outputs in a part.
  template <class Body>
  void for_each_patch(int64_t part, const Phase& phase, const Body& body) const {
    const auto first_from = [](const Axis& axis, int64_t place) {
      return ceil_div(place - axis.origin, axis.step);
    };
    for (int64_t begin = line_start(part), end = line_start(part + 1); begin < end;) {
      const int32_t index = pass.to.find(begin);
      const Image& image = pass.to.host[index];
      const int64_t line = (begin - image.offset) / image.width;
      const int64_t z = line / image.height, top = line % image.height;
      const int64_t lines = std::min(image.height - top, (end - begin) / image.width);
      begin += lines * image.width;
      if (z % phase.z.step != phase.z.origin) continue;
      const int64_t bottom = first_from(phase.y, top + lines),
                    width = first_from(phase.x, image.width);
      for (int64_t y = first_from(phase.y, top); y < bottom; y += kMostRows) {
        for (int64_t x = 0; x < width; x += kMostColumns) {
          body(Patch{index, z / phase.z.step, y, x, std::min(kMostRows, bottom - y),
                     std::min(kMostColumns, width - x)});
        }
      }
    }
  }

  // The row of the buffer at which a row of the patch starts.
  int64_t output_pixel(const Phase& phase, const Patch& patch, int64_t row) const;

  // The planes lie as [tap along z][x modulo the stride][channel][row][x / stride].
  int64_t input_size() const {
    return pass.phases[0].z.taps * pass.phases[0].x.stride * channels() * plane;
  }
  // Of a channel among those that were read, at a tap in the first row of the window.
  int64_t input_offset(const Phase& phase, int64_t tap_z, int64_t channel, int64_t tap_x) const {
    const int64_t shift = tap_x * phase.x.dilation, stride = phase.x.stride;
    return ((tap_z * stride + shift % stride) * channels() + channel) * plane + shift / stride;
  }
  // Fills them for `groups` groups from `group` on, with zeros outside the image.
  void read_input(const Phase& phase, const Patch& patch, int64_t group, int64_t groups,
                  float* planes) const;

  Pass pass;
  int64_t group_run;     // The groups that are read at a time.
  int64_t pitch, plane;  // Of the input's planes.
  int64_t threads;
  Split parts;

 private:
  int64_t channels() const { return group_run * pass.inputs; }
  int64_t line_start(int64_t part) const;

  Image folded_[3]{};
};

// From `count` pixels that lie `step` floats apart. Both may write up to a vector past `count` in
// each plane, and neither touches the pixels' other channels.
void to_planes(const float* pixels, int64_t step, int64_t count, int64_t channels,
               const float* buffer_end, float* planes, int64_t plane);
void from_planes(const float* planes, int64_t plane, int64_t count, int64_t channels, float* pixels,
                 int64_t step);

}  // namespace torchragged::conv::planes
