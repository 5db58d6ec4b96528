// Connectionist temporal classification (Graves et al., 2006), in logarithms.
//
// A target of S labels has 2S + 1 states, with a blank around each label. A table holds, for each
// step and state, the probability of the paths that end there. The second table, which only the
// gradient needs, is the same for the steps and the states in reverse.
#pragma once

#include "common/activation.h"
#include "common/geometry.h"

namespace torchragged {

struct CtcItem {
  int64_t first_row, steps;  // Rows past its steps are ignored.
  int64_t first_label, labels;
  int64_t table;  // Where its part of each table starts.

  TR_HD int64_t states() const { return 2 * labels + 1; }
};

struct Ctc {
  TR_PARAMS(Ctc);
  Geometry geometry;
  Dtype dtype;  // float32 or float64.
  int64_t classes, blank, table_size;
  const CtcItem* items;  // On the kernel's device.
  const void* log_probs;
  const int64_t* targets;
  void* losses;
  // Null if it is not wanted. As in torch, it is that of the logits under a log_softmax.
  void* gradient;

  TR_HD int64_t class_at(const CtcItem& item, int64_t state, bool reversed) const {
    if (state % 2 == 0) return blank;
    return targets[item.first_label + (reversed ? item.labels - 1 - state / 2 : state / 2)];
  }

  // Whether a path may come from two states back, past the blank between two labels.
  TR_HD bool skips_to(const CtcItem& item, int64_t state, bool reversed) const {
    return state >= 2 && class_at(item, state, reversed) != class_at(item, state - 2, reversed);
  }
};

TR_HD double log_up_to_three(double x) { return log(x); }

TR_HD float log_up_to_three(float x) {
#ifdef __CUDA_ARCH__
  return logf(x);
#else
  // A call into libm would not vectorise. This is 2 atanh(z), for z from 0 to 1/2.
  const float z = (x - 1) / (x + 1), q = z * z;
  const float high = 1 / 13.f + q * (1 / 15.f + q * (1 / 17.f + q * (1 / 19.f + q * (1 / 21.f))));
  const float low =
      1 / 3.f + q * (0.2f + q * (1 / 7.f + q * (1 / 9.f + q * (1 / 11.f + q * high))));
  return 2 * (z + z * q * low);
#endif
}

template <class A>
TR_HD A log_of_sum(A a, A b, A c) {
  const A higher = a > b ? a : b, highest = higher > c ? higher : c;
  const A shift = highest == -INFINITY ? A(0) : highest;
  const A sum = exponential(a - shift) + exponential(b - shift) + exponential(c - shift);
  return sum == 0 ? A(-INFINITY) : log_up_to_three(sum) + shift;
}

// From the item's part of the first table.
template <class A>
TR_HD A ctc_loss_of(const CtcItem& item, const A* table) {
  if (item.steps == 0) return item.labels == 0 ? A(0) : A(INFINITY);
  const A* end = table + item.steps * item.states();
  return -log_of_sum(end[-1], item.labels > 0 ? end[-2] : A(-INFINITY), A(-INFINITY));
}

}  // namespace torchragged
