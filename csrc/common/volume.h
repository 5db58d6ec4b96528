// The ops of taps.h on volumes, in one pass.
//
// A volume is held as an image of depth * height rows. An output row reads some slices times some
// rows of each, which is again a list of rows, so the loops for images serve.
#pragma once

#include "common/pool.h"
#include "common/resample.h"

namespace torchragged {

// How the rows of a mapping's source and target divide into slices.
struct alignas(16) Slices {
  int32_t in_depth, in_height, out_depth, out_height;
};

template <class Inner>
struct StackedAxis {
  Inner z, y;
  Slices slices;

  TR_HD int32_t source(int32_t o) const {
    const int32_t slice = o / slices.out_height;
    const int32_t from = z.source(slice), row = y.source(o - slice * slices.out_height);
    return from < 0 || row < 0 ? -1 : from * slices.in_height + row;
  }

  // The parts, whose count is a power of two, take turns to start a slice. So they get equal
  // shares of a deep and flat window too.
  template <class Visit>
  TR_HD void sources(int32_t o, Part part, const Visit& visit) const {
    const int32_t slice = o / slices.out_height, own_row = o - slice * slices.out_height;
    z.sources(slice, Part{}, [&](int32_t from, auto z_weight) {
      y.sources(own_row, part, [&](int32_t row, auto y_weight) {
        visit(from * slices.in_height + row, z_weight * y_weight);
      });
      part.index = (part.index + 1) & (part.count - 1);
    });
  }
};

// Maps that only copy do not say.
template <class Map>
constexpr bool kHasManySources = requires { requires Map::kManySources; };

// `depth` is a second map, whose columns stand for the slices.
template <class Map>
struct Stacked {
  static constexpr bool kManySources = kHasManySources<Map>;
  Map plane, depth;
  const Slices* slices;  // One per volume, on the kernel's device.

  TR_HD auto rows(int32_t volume) const {
    const Slices own = slices[volume];
    return StackedAxis<decltype(plane.axis(0, 0, 0, 0))>{
        depth.axis(volume, 1, own.in_depth, own.out_depth),
        plane.axis(volume, 0, own.in_height, own.out_height), own};
  }

  TR_HD auto axis(int32_t volume, int dimension, int32_t in, int32_t out) const {
    return plane.axis(volume, dimension, in, out);
  }

  Stacked<Transposed<Map>> transposed() const { return {{plane}, {depth}, slices}; }
};

struct AvgPool3d {
  TR_PARAMS(AvgPool3d);
  AvgPool plane;
  Pooling depth;
  const Slices* slices;
};

struct MaxPool3d {
  TR_PARAMS(MaxPool3d);
  MaxPool plane;
  Pooling depth;
  const Slices* slices;
};

struct MaxRoute3d {
  TR_PARAMS(MaxRoute3d);
  MaxRoute plane;
  Pooling depth;
  const Slices* slices;
};

// By nearest neighbours or linearly.
struct Resize3d {
  TR_PARAMS(Resize3d);
  Resize plane;
  double depth_step;
  const Slices* slices;
};

struct Reframe3d {
  TR_PARAMS(Reframe3d);
  Reframe plane;
  FrameMap depth;
  const Slices* slices;
};

}  // namespace torchragged
