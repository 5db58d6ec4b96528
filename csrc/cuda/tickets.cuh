// How warps of one launch hand results to each other. The emulator has its own in this one's place.
//
// This is the only atomic. It counts arrivals, and so decides who adds, but never in what order.
#pragma once

#include "cuda/platform.cuh"

namespace torchragged {

// Whether this warp is the last of `expected` to get here with this counter, which is then zero
// again. If so, `load_handed_over` sees what the others stored before. The whole warp calls it.
TR_DEVICE bool arrives_last(uint32_t* counter, uint32_t expected) {
  // A fence releases or acquires only through an atomic of its own thread. The two barriers extend
  // that to the other lanes, as a shuffle would not.
  sync_warp();
  uint32_t earlier = 0;
  if (threadIdx.x % kWarpSize == 0) {
    __threadfence();
    earlier = atomicInc(counter, expected - 1);
    if (earlier == expected - 1) __threadfence();
  }
  sync_warp();
  return shuffle(earlier, 0) == expected - 1;
}

// Unlike `load_global`, it may read what the running kernel wrote. It goes past L1.
template <class T>
TR_DEVICE T load_handed_over(const T* address) {
  return bit_cast<T>(__ldcg(reinterpret_cast<const Bits<T>*>(address)));
}

}  // namespace torchragged
