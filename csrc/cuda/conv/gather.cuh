// Which source pixels each row of an implicit matrix product reads.
//
// In the forward pass a row is an output pixel. In the input gradient the input is cut into cells
// of stride x stride pixels, and a row is one pixel of a cell. Pixels at the same place in their
// cells, a phase, meet the same few taps, so each phase is a small convolution of stride 1.
//
// Volumes have instances of their own, so that z costs the kernels for images no register.
#pragma once

#include <bit>

#include "common/geometry.h"
#include "cuda/device.cuh"

namespace torchragged::conv {

// Divides numbers from 0 to 2^31 by a multiplication.
struct Divider {
  int divisor, shift;
  uint32_t multiplier;

  Divider() = default;
  explicit Divider(int value)
      : divisor(value),
        shift(31 + static_cast<int>(std::bit_width(value - 1u))),
        multiplier(ceil_div<uint64_t>(uint64_t{1} << shift, value)) {}

  TR_DEVICE int quotient(uint32_t number) const {
    return static_cast<int>(uint64_t{number} * multiplier >> shift);
  }
};

// Moves on from `image` to the image that holds `row`.
TR_DEVICE int seek(const Geometry& geometry, int image, int row) {
  return row < geometry.images[image + 1].offset ? image : geometry.find(row);
}

// The longest side of a kernel that `Reach` can describe.
constexpr int kMaxGatherKernel = 127;

// A phase's taps along one axis. Tap t of cell c reads the source at c * scale + origin + t *
// spacing. In the input gradient its weight is number first - t * period.
struct Taps {
  int phase, count, origin, first;
};

struct Axis {
  WindowAxis window;
  int scale, phases, period;
  Divider spacing;

  template <bool kInputGrad>
  TR_DEVICE Taps taps(int phase) const {
    return kInputGrad ? taps_of_phase(phase) : Taps{0, window.kernel, -window.before, 0};
  }

  TR_DEVICE Taps taps_of_phase(int phase) const {
#pragma unroll 1
    for (int tap = window.kernel - 1; tap >= 0; --tap) {
      const int shifted = phase + window.before - tap * window.dilation;
      if (shifted % window.stride == 0) {
        return {phase, tap / period + 1, shifted / window.stride, tap};
      }
    }
    return {phase, 0, 0, 0};
  }

  // Two bytes: 127 + the first tap inside the source, and 128 - the first one past it.
  TR_DEVICE uint32_t bounds(int start, int size, int count) const {
    const auto taps_below = [&](int limit) {
      return min(spacing.quotient(max(limit - start, 0) + spacing.divisor - 1), count);
    };
    return (127 + taps_below(0)) | (128 - taps_below(size)) << 8;
  }
};

// Added to pixel numbers, so that one in the padding left of the first pixel is still unsigned.
constexpr uint32_t kPixelBias = kMaxSide;

// A row's window.
struct alignas(16) Reach {
  uint32_t pixel;  // Of its first tap. That may lie anywhere, so sums wrap round to the true pixel.
  uint32_t width;
  uint32_t bounds;  // Axis::bounds of y and of x.
  int destination;  // The pixel that it writes, or -1.

  TR_DEVICE static Reach none() { return {0, 0, 0x807f807fu, -1}; }
};

// What z adds to it.
struct alignas(8) DepthReach {
  uint32_t plane, bounds;
};

struct Row {
  Reach reach;
  DepthReach depth;

  TR_DEVICE static Row none() { return {Reach::none(), {0, 0}}; }
};

// kRows rows in shared memory. The parts lie apart, so that neither meets a bank twice.
template <bool kVolume, int kRows>
struct RowTable {
  static constexpr int kBytes = kRows * (sizeof(Reach) + (kVolume ? sizeof(DepthReach) : 0));
  Shared<Reach> reaches;

  TR_DEVICE Shared<DepthReach> depths() const {
    return {reaches.offset + kRows * int{sizeof(Reach)}};
  }

  TR_DEVICE void store(int index, const Row& row) const {
    reaches.store(index, row.reach);
    if constexpr (kVolume) depths().store(index, row.depth);
  }

  TR_DEVICE Row load(int index) const {
    return {reaches.load(index), kVolume ? depths().load(index) : DepthReach{}};
  }
};

struct Phase {
  Taps z, y, x;
};

// A place along the flattened (tap z, tap y, tap x, channel) axis.
struct Cursor {
  int z, y, x, channel;

  template <bool kVolume>
  TR_DEVICE static Cursor at(unsigned index, unsigned taps_y, unsigned taps_x,
                             const Divider& channels) {
    const unsigned tap = channels.quotient(index), line = tap / taps_x;
    const unsigned z = kVolume ? line / taps_y : 0;
    return {static_cast<int>(z), static_cast<int>(line - z * taps_y),
            static_cast<int>(tap - line * taps_x),
            static_cast<int>(index - tap * channels.divisor)};
  }

  template <bool kVolume>
  TR_DEVICE void advance(const Cursor& step, int taps_y, int taps_x, int channels) {
    y += step.y, x += step.x, channel += step.channel;
    if (channel >= channels) channel -= channels, ++x;
    if (x >= taps_x) x -= taps_x, ++y;
    if constexpr (kVolume) {
      z += step.z;
      if (y >= taps_y) y -= taps_y, ++z;
    }
  }
};

// What a cursor adds to any row's Reach.
struct Tap {
  uint32_t code;  // Sets the top bit of a byte of `bounds` if the tap is outside.
  uint32_t rows;
  uint32_t depth_code, slices;
  uintptr_t address;
};

struct Gather {
  Geometry source, cells;
  const Image* destination;
  Axis z, y, x;
  uintptr_t data;    // Of pixel -kPixelBias.
  uint32_t pitch;    // The bytes of a source pixel.
  Divider channels;  // Of one group, as they lie in `data`.

  TR_HD int phases() const { return z.phases * y.phases * x.phases; }

  template <bool kVolume, bool kInputGrad>
  TR_DEVICE Phase phase(unsigned number) const {
    const unsigned line = number / x.phases, slice = kVolume ? line / y.phases : 0;
    return {kVolume ? z.taps<kInputGrad>(slice) : Taps{0, 1, 0, 0},
            y.taps<kInputGrad>(line - slice * y.phases), x.taps<kInputGrad>(number % x.phases)};
  }

  template <bool kVolume, bool kInputGrad>
  TR_DEVICE Row reach(int image, int row, const Phase& taps) const {
    const Image grid = cells.images[image], from = source.images[image];
    const unsigned cell = row - grid.offset, line = cell / grid.width;
    const int cell_z = kVolume ? line / grid.height : 0;
    const int cell_y = line - cell_z * grid.height, cell_x = cell - line * grid.width;
    if constexpr (kInputGrad) {
      const Image to = destination[image];
      const int to_z = cell_z * z.window.stride + taps.z.phase;
      const int to_y = cell_y * y.window.stride + taps.y.phase;
      const int to_x = cell_x * x.window.stride + taps.x.phase;
      if (to_y >= to.height || to_x >= to.width || (kVolume && to_z >= to.depth()))
        return Row::none();
      row = to.offset + (to_z * to.height + to_y) * to.width + to_x;
    }
    const int top = cell_y * y.scale + taps.y.origin, left = cell_x * x.scale + taps.x.origin;
    const uint32_t width = from.width;
    Row result{
        {kPixelBias + from.offset + top * width + left, width,
         y.bounds(top, from.height, taps.y.count) | x.bounds(left, from.width, taps.x.count) << 16,
         row},
        {}};
    if constexpr (kVolume) {
      const int front = cell_z * z.scale + taps.z.origin;
      result.depth = {width * from.height, z.bounds(front, from.depth(), taps.z.count)};
      result.reach.pixel += front * result.depth.plane;
    }
    return result;
  }

  // A cursor past the last tap is outside for every row.
  template <class T>
  TR_DEVICE Tap tap(const Cursor& cursor, int group) const {
    const uint32_t tap_z = min(cursor.z, kMaxGatherKernel);
    const uint32_t tap_y = min(cursor.y, kMaxGatherKernel), tap_x = cursor.x;
    const uint32_t columns = tap_x * x.spacing.divisor;
    const uint32_t within = (group * channels.divisor + cursor.channel) * unsigned{sizeof(T)};
    return {tap_y * 0xffu + tap_x * 0xff0000u, tap_y * y.spacing.divisor, tap_z * 0xffu,
            tap_z * z.spacing.divisor, data + uint64_t{columns} * pitch + within};
  }

  template <bool kVolume>
  TR_DEVICE static bool inside(const Row& row, const Tap& tap) {
    const uint32_t along_z = kVolume ? row.depth.bounds + tap.depth_code : 0;
    return (((row.reach.bounds + tap.code) | along_z) & 0x80808080u) == 0;
  }

  template <bool kVolume>
  TR_DEVICE uintptr_t address(const Row& row, const Tap& tap) const {
    const uint32_t along_z = kVolume ? tap.slices * row.depth.plane : 0;
    return tap.address + uint64_t{row.reach.pixel + tap.rows * row.reach.width + along_z} * pitch;
  }
};

}  // namespace torchragged::conv
