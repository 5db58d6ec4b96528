// For kernels that read whole pixels from anywhere. A team of up to a warp's threads takes one
// item, such as a point, and its threads take neighbouring channels.
#pragma once

#include "cuda/rows.cuh"

namespace torchragged {

// A thread's channels in one round, over which it spreads the cost of the index logic.
constexpr int kTeamChannels = 4;

struct Teams {
  int32_t items, bits = 0;

  Teams(int32_t item_count, int32_t channels) : items(item_count) {
    while (bits < 5 && kTeamChannels << bits < channels) ++bits;
  }

  LaunchShape shape() const {
    return {{ceil_div<int64_t>(int64_t{items} << bits, kRowThreads)}, kRowThreads};
  }

  TR_DEVICE int32_t size() const { return 1 << bits; }
  TR_DEVICE int32_t lane() const { return threadIdx.x & (size() - 1); }
  // Past the last one in some threads of the last block.
  TR_DEVICE int32_t item() const {
    return static_cast<int32_t>((int64_t{blockIdx.x} * kRowThreads + threadIdx.x) >> bits);
  }
};

// An element of a type that accumulates in A. Choosing that type at run time keeps the build short.
template <class A>
TR_DEVICE A load_widened(const void* data, Dtype dtype, int64_t index) {
  if (sizeof(A) == 8 || dtype == Dtype::kFloat32) {
    return load_global(static_cast<const A*>(data) + index);
  }
  const uint16_t bits = load_global(static_cast<const uint16_t*>(data) + index);
  return dtype == Dtype::kFloat16 ? static_cast<float>(bit_cast<Half>(bits))
                                  : static_cast<float>(bit_cast<BFloat16>(bits));
}

// The first place in [0, count) that is not before some bound.
template <class IsBefore>
TR_DEVICE int32_t first_not_before(int32_t count, const IsBefore& is_before) {
  int32_t low = 0;
  for (int32_t high = count; low < high;) {
    const int32_t middle = low + (high - low) / 2;
    if (is_before(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace torchragged
