// Resize and Reframe of resample.h. Each back end compiles them once, after its loops for taps.h.
#pragma once

#include "common/columns.h"
#include "common/resample.h"

namespace torchragged {

// For a map that copies, and so takes any element type. Only its transpose adds.
template <class Params, class Map>
void copy_or_collect(Context& context, const Params& p, const Map& map) {
  if (!p.transposed) return copy_taps(context, p.mapping, p.element, map);
  dispatch_wide(
      p.dtype, [&]<class A>(A) { sum_taps<A>(context, p.mapping, p.dtype, Transposed<Map>{map}); });
}

template <int kTaps>
void interpolate(Context& context, const Resize& p) {
  dispatch_wide(p.dtype, [&]<class A>(A) {
    using Map = InterpolationMap<A, kTaps>;
    const Map map{p.align_corners, {static_cast<A>(p.steps[0]), static_cast<A>(p.steps[1])}};
    if (p.transposed) return sum_taps<A>(context, p.mapping, p.dtype, Transposed<Map>{map});
    sum_taps<A>(context, p.mapping, p.dtype, map);
  });
}

inline void antialias(Context& context, const Resize& p) {
  dispatch_wide(p.dtype, [&]<class A>(A) {
    using Map = AntialiasMap<A>;
    const Map map{
        p.align_corners,
        1 + static_cast<int>(p.mode) - static_cast<int>(Interpolation::kAntialiasedBilinear),
        {static_cast<A>(p.steps[0]), static_cast<A>(p.steps[1])}};
    if (p.transposed) return sum_taps<A>(context, p.mapping, p.dtype, Transposed<Map>{map});
    sum_taps<A>(context, p.mapping, p.dtype, map);
  });
}

TR_KERNEL(Resize) {
  if (p.mode >= Interpolation::kAntialiasedBilinear) return antialias(context, p);
  if (p.mode == Interpolation::kBilinear) return interpolate<2>(context, p);
  if (p.mode == Interpolation::kBicubic) return interpolate<4>(context, p);
  const NearestMap map{p.mode == Interpolation::kNearestExact,
                       {static_cast<float>(p.steps[0]), static_cast<float>(p.steps[1])}};
  copy_or_collect(context, p, map);
}

TR_KERNEL(Reframe) { copy_or_collect(context, p, p.map); }

}  // namespace torchragged
