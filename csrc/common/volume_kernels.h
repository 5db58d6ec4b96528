// The kernels of volume.h. Each back end compiles them once, after its loops for taps.h.
#pragma once

#include "common/columns.h"
#include "common/volume.h"

namespace torchragged {

template <class A>
Stacked<PoolMap<A>> stacked_pool(const Pooling& plane, const Pooling& depth, const Slices* slices) {
  return {PoolMap<A>(plane), PoolMap<A>(depth), slices};
}

template <class A, class Params, class Map>
void sum_either_way(Context& context, const Params& p, const Stacked<Map>& map) {
  if (p.transposed) return sum_taps<A>(context, p.mapping, p.dtype, map.transposed());
  sum_taps<A>(context, p.mapping, p.dtype, map);
}

template <class Params, class Map>
void copy_or_sum_back(Context& context, const Params& p, const Stacked<Map>& map) {
  if (!p.transposed) return copy_taps(context, p.mapping, p.element, map);
  dispatch_wide(p.dtype,
                [&]<class A>(A) { sum_taps<A>(context, p.mapping, p.dtype, map.transposed()); });
}

TR_KERNEL(AvgPool3d) {
  dispatch_wide(p.plane.dtype, [&]<class A>(A) {
    sum_either_way<A>(context, p.plane, stacked_pool<A>(p.plane.pooling, p.depth, p.slices));
  });
}

TR_KERNEL(MaxPool3d) {
  const MaxPool& pool = p.plane;
  max_taps(context, pool.mapping, pool.dtype, stacked_pool<float>(pool.pooling, p.depth, p.slices),
           pool.indices);
}

TR_KERNEL(MaxRoute3d) {
  const MaxRoute& route = p.plane;
  const auto map = stacked_pool<float>(route.pooling, p.depth, p.slices);
  if (route.transposed) {
    route_taps<true>(context, route.mapping, route.dtype, map.transposed(), route.indices);
  } else {
    route_taps<false>(context, route.mapping, route.dtype, map, route.indices);
  }
}

// Both maps are a flag and their steps, in the type A.
template <class Map, class A>
Stacked<Map> stacked_resize(const Resize3d& p, bool flag) {
  const auto y = static_cast<A>(p.plane.steps[0]), x = static_cast<A>(p.plane.steps[1]);
  return {{flag, {y, x}}, {flag, {0, static_cast<A>(p.depth_step)}}, p.slices};
}

TR_KERNEL(Resize3d) {
  const Resize& resize = p.plane;
  if (resize.mode != Interpolation::kBilinear) {
    const bool exact = resize.mode == Interpolation::kNearestExact;
    return copy_or_sum_back(context, resize, stacked_resize<NearestMap, float>(p, exact));
  }
  dispatch_wide(resize.dtype, [&]<class A>(A) {
    const auto map = stacked_resize<InterpolationMap<A, 2>, A>(p, resize.align_corners);
    sum_either_way<A>(context, resize, map);
  });
}

TR_KERNEL(Reframe3d) {
  copy_or_sum_back(context, p.plane, Stacked<FrameMap>{p.plane.map, p.depth, p.slices});
}

}  // namespace torchragged
