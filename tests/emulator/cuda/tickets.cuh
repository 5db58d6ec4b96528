// Stands in for csrc/cuda/tickets.cuh, which documents these functions.
#pragma once

#include "cuda/platform.cuh"

namespace torchragged {

inline bool arrives_last(uint32_t* counter, uint32_t expected, Site site = Site::current()) {
  sync_warp(site);
  uint32_t earlier = 0;
  if (threadIdx.x % kWarpSize == 0) {
    earlier = *counter;
    *counter = earlier >= expected - 1 ? 0 : earlier + 1;
  }
  sync_warp(site);
  return shuffle(earlier, 0, site) == expected - 1;
}

template <class T>
T load_handed_over(const T* address, Site site = Site::current()) {
  return load_global(address, site);
}

}  // namespace torchragged
