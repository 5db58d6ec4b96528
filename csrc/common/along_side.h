// Work along one side of each item, which leaves the values where they lie. CPU only.
#pragma once

#include "common/kernel.h"

namespace torchragged {

// In the order of SUM and its kin in python/torchragged/_ops/sides.py. A spread repeats each line's
// value along it, and is the gradient of the sum or the mean.
enum class SideWork : int32_t {
  kSum,
  kMean,
  kSpreadSum,
  kSpreadMean,
  kMax,
  kMin,
  kSoftmax,
  kLogSoftmax,
  kCount
};

// An item is [outer, length, inner, channels], and its reduction [outer, inner, channels].
struct SideSizes {
  int64_t outer, length, inner;
};

// With `grad`, `output` is the input's gradient. A softmax then takes its result as `input`.
struct AlongSide {
  TR_PARAMS(AlongSide);
  int64_t count, channels;
  const SideSizes* items;
  SideWork work;
  const float *input, *grad;
  float* output;
};

}  // namespace torchragged
