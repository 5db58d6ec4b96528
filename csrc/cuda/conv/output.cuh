// What happens to a sum on its way out: bias, residual, activation, and a store or a running total.
#pragma once

#include "common/activation.h"
#include "cuda/device.cuh"
#include "cuda/ptx.cuh"

namespace torchragged::conv {

struct Output {
  const void *bias, *residual;
  void* data;  // [pixels, channels], or with `pooled` the totals of a RunTotal.
  Activation activation;
  int channels, group_channels;
  bool pooled;
};

// Out of line, since unrolled copies of erf and exp would outweigh the kernels around them.
template <class A, int kCount>
TR_DEVICE_CALL Pack<A, kCount> activate_slowly(Pack<A, kCount> values, Activation activation) {
#pragma unroll
  for (A& value : values.elements) value = activate(value, activation);
  return values;
}

template <class A, int kCount>
TR_DEVICE Pack<A, kCount> activate_pack(Pack<A, kCount> values, Activation activation) {
  if (activation == Activation::kRelu) {
#pragma unroll
    for (A& value : values.elements) value = activate(value, Activation::kRelu);
  } else if (activation != Activation::kNone) {
    values = activate_slowly(values, activation);
  }
  return values;
}

// Elements as they wait in registers. As 16-bit values they would each be given a register.
template <class T, int kCount>
struct Stored {
  using A = Accumulator<T>;
  static constexpr int kWords = kCount * sizeof(T) / 4;
  Pack<uint32_t, kWords> words;

  TR_DEVICE void load(uintptr_t address, bool valid, Site site = Site::current()) {
    words = load_or_zero<kWords>(address, valid, site);
  }

  TR_DEVICE Pack<A, kCount> widen() const {
    Pack<A, kCount> values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (std::is_same_v<T, BFloat16>) {
        values[i] = bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
      } else {
        values[i] = static_cast<A>(bit_cast<Pack<T, kCount>>(words)[i]);
      }
    }
    return values;
  }
};

template <class T, class A, int kCount>
TR_DEVICE void store_narrowed(T* address, const Pack<A, kCount>& values,
                              Site site = Site::current()) {
  if constexpr (sizeof(T) == 2) {
    Pack<uint32_t, kCount / 2> words;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) words[i / 2] = narrow_pair<T>(values[i], values[i + 1]);
    store_pack(reinterpret_cast<uint32_t*>(address), words, site);
  } else {
    store_pack(address, values, site);
  }
}

template <class A, int kCount>
TR_DEVICE Pack<A, kCount> operator+(Pack<A, kCount> a, const Pack<A, kCount>& b) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) a[i] += b[i];
  return a;
}

// Element by element, so that a bias may lie at any address.
template <class T, int kCount>
TR_DEVICE Pack<Accumulator<T>, kCount> load_bias(const Output& output, int channel) {
  Pack<Accumulator<T>, kCount> bias{};
  if (output.bias == nullptr) return bias;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    bias[i] = static_cast<Accumulator<T>>(static_cast<const T*>(output.bias)[channel + i]);
  }
  return bias;
}

// The residual and the activation, for a sum that has its bias.
template <class T, class A>
TR_DEVICE A finish_element(const void* residual, Activation activation, A sum, int64_t index) {
  if (residual != nullptr)
    sum += static_cast<A>(load_global(static_cast<const T*>(residual) + index));
  return activate_pack(Pack<A, 1>{sum}, activation)[0];
}

// One channel's total over a run of rows, for average pooling. The part of run r that lies in
// image i goes to row r + i of the totals, which no other part shares since both only grow.
template <class A>
struct RunTotal {
  A* totals;  // At this run and channel.
  int64_t channels;
  int image = -1;
  A total = 0;

  TR_DEVICE RunTotal(const Output& output, int run, int channel)
      : totals(static_cast<A*>(output.data) + int64_t{run} * output.channels + channel),
        channels(output.channels) {}

  TR_DEVICE void add(int row_image, A value) {
    if (row_image != image) {
      flush();
      image = row_image;
      total = 0;
    }
    total += value;
  }

  TR_DEVICE void flush() const {
    if (image >= 0) store_global(totals + image * channels, total);
  }
};

}  // namespace torchragged::conv
