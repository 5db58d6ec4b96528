#include "cpu/conv/depthwise.h"

namespace torchragged::conv {
namespace {

constexpr int64_t kBytesAhead = 1024;

// Calls body<lanes, vectors>(channel) over all channels: kVectors vectors at a time, then fewer,
// then narrower ones, so that nothing is read past a pixel's end.
template <int kGroup, int kCount, int kVectors, class Body>
TR_HD void for_each_strip(int64_t channel, int64_t channels, const Body& body) {
  constexpr int64_t kWidth = int64_t{kCount} * kVectors;
  for (; channel + kWidth <= channels; channel += kWidth) {
    body.template operator()<kCount, kVectors>(channel);
  }
  if (channel == channels) return;
  if constexpr (kVectors > 1) {
    for_each_strip<kGroup, kCount, kVectors - 1>(channel, channels, body);
  } else if constexpr (kCount > kGroup) {
    for_each_strip<kGroup, (kCount > 4 ? kCount / 2 : 1), 1>(channel, channels, body);
  }
}

// Lane kInput of each group, in all lanes of that group.
template <int kGroup, int kInput, class V>
TR_HD V spread(V value) {
  if constexpr (kGroup == 1) {
    return value;
  } else {
    constexpr auto kFrom = [](int lane) { return lane / kGroup * kGroup + kInput; };
    return shuffle<kFrom>(value, value);
  }
}

// Calls body(i, the channels c(i) of the vector at `source`) for each input i of a group.
template <int kGroup, int kCount, class A, class Body>
TR_HD void for_each_input(const A* source, const Body& body) {
  const auto value = load<A, kCount>(source);
  [&]<int... kInput>(std::integer_sequence<int, kInput...>) __attribute__((always_inline)) {
    (body(kInput, spread<kGroup, kInput>(value)), ...);
  }(std::make_integer_sequence<int, kGroup>{});
}

template <int kGroup, int kRows, int kCount, int kVectors, class A>
TR_HD void multiply_tile(const DepthwiseProduct<A>& p, int64_t first, int64_t channel) {
  using V = Vector<A, kCount>;
  V sums[kRows][kVectors];
  TR_UNROLL for (int v = 0; v < kVectors; ++v) {
    const V bias = load<A, kCount>(p.bias + channel + v * kCount);
    TR_UNROLL for (int row = 0; row < kRows; ++row) sums[row][v] = bias;
  }
  const A* const* rows = p.rows + first;
  const A* weights = p.weights + channel;
  for (int64_t tap = 0; tap < p.taps; ++tap, rows += p.pitch, weights += kGroup * p.weight_pitch) {
    TR_UNROLL for (int v = 0; v < kVectors; ++v) {
      TR_UNROLL for (int row = 0; row < kRows; ++row) {
        for_each_input<kGroup, kCount>(rows[row] + channel + v * kCount, [&](int i, V input) {
          sums[row][v] += input * load<A, kCount>(weights + i * p.weight_pitch + v * kCount);
        });
      }
    }
  }
  const int64_t ahead = std::max<int64_t>(kBytesAhead, kRows * p.channels * sizeof(A));
  TR_UNROLL for (int row = 0; row < kRows; ++row) {
    A* output = p.outputs[first + row] + channel;
    // At a stride of 1, only the last tap reads pixels that no earlier output has read.
    TR_UNROLL for (int byte = 0; byte < kVectors * kCount * int{sizeof(A)}; byte += 64) {
      prefetch((rows - p.pitch)[row] + channel, ahead + byte);
      if (p.fresh_line > 0) {
        TR_UNROLL for (const int64_t back : {int64_t{2}, p.fresh_line + 1, p.fresh_line + 2})
            prefetch((rows - back * p.pitch)[row] + channel, 2 * ahead + byte);
      }
      prefetch(output, ahead + byte);
    }
    TR_UNROLL for (int v = 0; v < kVectors; ++v) store(output + v * kCount, sums[row][v]);
  }
}

template <int kGroup, class A>
void multiply_groups(const DepthwiseProduct<A>& product) {
  constexpr int kRows = 4, kWidest = kGroup == 1 ? 3 : 2;
  static_assert(kRowUnit % kRows == 0);
  const DepthwiseProduct<A> p = product;  // No store can change a copy.
  // A last vector that overlaps the one before it is quicker than several narrow ones.
  const int64_t whole = p.channels < kLanes<A> ? p.channels : p.channels / kLanes<A> * kLanes<A>;
  for (int64_t first = 0; first < p.count; first += kRows) {
    for_each_strip<kGroup, kLanes<A>, kWidest>(
        0, whole, [&]<int kCount, int kVectors>(int64_t channel) {
          multiply_tile<kGroup, kRows, kCount, kVectors>(p, first, channel);
        });
    if (whole < p.channels)
      multiply_tile<kGroup, kRows, kLanes<A>, 1>(p, first, p.channels - kLanes<A>);
  }
}

// Takes kTaps taps at a time from `first` on, and leaves the rest to smaller tiles.
template <int kGroup, int kCount, int kVectors, int kTaps = 3, class A>
void multiply_taps(const DepthwiseGradProduct<A>& p, int64_t channel, int64_t first = 0) {
  using V = Vector<A, kCount>;
  for (; first + kTaps <= p.taps; first += kTaps) {
    V sums[kTaps * kGroup][kVectors] = {};
    const A* const* rows = p.rows + first * p.pitch;
    const A* grads = p.grads + channel;
    for (int64_t row = 0; row < p.count; ++row, grads += p.grad_pitch) {
      TR_UNROLL for (int v = 0; v < kVectors; ++v) {
        const V grad = load<A, kCount>(grads + v * kCount);
        TR_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
          for_each_input<kGroup, kCount>(
              rows[tap * p.pitch + row] + channel + v * kCount,
              [&](int i, V input) { sums[tap * kGroup + i][v] += input * grad; });
        }
      }
    }
    TR_UNROLL for (int row = 0; row < kTaps * kGroup; ++row) {
      TR_UNROLL for (int v = 0; v < kVectors; ++v) {
        A* output = p.output + (first * kGroup + row) * p.output_pitch + channel + v * kCount;
        store(output, load<A, kCount>(output) + sums[row][v]);
      }
    }
  }
  if constexpr (kTaps > 1) multiply_taps<kGroup, kCount, kVectors, 1>(p, channel, first);
}

template <int kGroup, class A>
void multiply_groups(const DepthwiseGradProduct<A>& p) {
  constexpr int kWidest = kGroup == 1 ? 3 : 1;
  for_each_strip<kGroup, kLanes<A>, kWidest>(0, p.channels,
                                             [&]<int kCount, int kVectors>(int64_t channel) {
                                               multiply_taps<kGroup, kCount, kVectors>(p, channel);
                                             });
}

template <class A, class Product>
void multiply_any_groups(const Product& product) {
  if constexpr (std::is_same_v<A, float>) {
    if (product.group_size == 4) return multiply_groups<4>(product);
  }
  multiply_groups<1>(product);
}

}  // namespace

template <class A>
void multiply(const DepthwiseProduct<A>& product) {
  multiply_any_groups<A>(product);
}

template <class A>
void multiply(const DepthwiseGradProduct<A>& product) {
  multiply_any_groups<A>(product);
}

template void multiply(const DepthwiseProduct<float>&);
template void multiply(const DepthwiseProduct<double>&);
template void multiply(const DepthwiseGradProduct<float>&);
template void multiply(const DepthwiseGradProduct<double>&);

}  // namespace torchragged::conv
