// The kernels of pool.h. Each back end compiles them once, after its loops for taps.h.
#pragma once

#include "common/columns.h"
#include "common/pool.h"

namespace torchragged {

TR_KERNEL(AvgPool) {
  dispatch_wide(p.dtype, [&]<class A>(A) {
    const PoolMap<A> map(p.pooling);
    if (p.transposed) return sum_taps<A>(context, p.mapping, p.dtype, Transposed<PoolMap<A>>{map});
    sum_taps<A>(context, p.mapping, p.dtype, map);
  });
}

TR_KERNEL(MaxPool) { max_taps(context, p.mapping, p.dtype, PoolMap<float>(p.pooling), p.indices); }

TR_KERNEL(MaxRoute) {
  const PoolMap<float> map(p.pooling);
  if (p.transposed) {
    route_taps<true>(context, p.mapping, p.dtype, Transposed<PoolMap<float>>{map}, p.indices);
  } else {
    route_taps<false>(context, p.mapping, p.dtype, map, p.indices);
  }
}

}  // namespace torchragged
