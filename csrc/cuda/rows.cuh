// How the memory-bound kernels spread a [rows, channels] buffer over threads.
//
// Blocks take equal numbers of rows and ignore where images end, so one huge image and thousands
// of tiny ones fill the card alike. Neighbouring threads take neighbouring packs of channels.
#pragma once

#include <algorithm>

#include "common/columns.h"
#include "cuda/device.cuh"

namespace torchragged {

constexpr int kRowThreads = 256;

// Threads that keep a card's memory busy.
inline int64_t threads_to_fill(const Context& context) {
  return int64_t{current_card(context).multiprocessors} * 1024;
}

struct RowTiles {
  int32_t rows, packs;
  int32_t lanes, slots;  // A block's threads, across a row and across rows.
  int32_t tiles;         // Blocks across a row.
  int32_t rounds;        // Rows per thread.
  int32_t packs_per_thread;

  RowTiles(const Context& context, int32_t row_count, int32_t pack_count, int32_t thread_packs,
           int32_t most_rounds)
      : rows(row_count), packs(pack_count), packs_per_thread(thread_packs) {
    tiles = ceil_div(packs, kRowThreads * thread_packs);
    lanes = ceil_div(packs, tiles * thread_packs);
    if (packs % 2 == 0) lanes += lanes % 2;  // Two 16-byte packs make a sector.
    slots = kRowThreads / lanes;
    rounds = std::clamp<int64_t>(threads() / (2 * threads_to_fill(context)), 1, most_rounds);
  }

  int64_t threads() const { return int64_t{rows} * lanes * tiles; }
  LaunchShape shape() const {
    return {{int64_t{ceil_div(rows, slots * rounds)} * tiles}, kRowThreads};
  }
};

// A thread takes the rows first_row, first_row + slots and so on up to end_row, and in each of
// them the packs first_pack, first_pack + lanes and so on.
struct RowThread {
  int32_t first_row, end_row, first_pack;

  TR_DEVICE explicit RowThread(const RowTiles& tiles) {
    const int32_t slot = threadIdx.x / tiles.lanes, lane = threadIdx.x % tiles.lanes;
    const int32_t block_rows = tiles.slots * tiles.rounds;
    const int32_t start = static_cast<int32_t>(blockIdx.x / tiles.tiles) * block_rows;
    first_pack = blockIdx.x % tiles.tiles * tiles.lanes * tiles.packs_per_thread + lane;
    first_row = start + slot;
    end_row =
        slot < tiles.slots && first_pack < tiles.packs ? min(start + block_rows, tiles.rows) : 0;
  }
};

// The image of rows that only rise. It searches only when they leave an image.
struct ImageCursor {
  int32_t index = 0;
  Image image{};

  // Returns whether the image changed.
  TR_DEVICE bool seek(const Geometry& geometry, int32_t row) {
    if (row < image.offset + image.pixels) return false;
    index = geometry.find(row);
    image = geometry.images[index];
    return true;
  }
};

// Calls body(T{}, count) for the type that accumulates in A, and the elements in one access.
// float64 is for checking, and makes do with single elements.
template <class A, class Body>
void dispatch_packs(Dtype dtype, int32_t channels, bool aligned, const Body& body) {
  const auto by_count = [&]<class T>(T zero) {
    if (aligned && channels % kPackSize<T> == 0) {
      return body(zero, std::integral_constant<int, kPackSize<T>>{});
    }
    body(zero, std::integral_constant<int, 1>{});
  };
  if constexpr (std::is_same_v<A, double>) {
    body(double{}, std::integral_constant<int, 1>{});
  } else if (dtype == Dtype::kFloat32) {
    by_count(float{});
  } else {
    dtype == Dtype::kFloat16 ? by_count(Half{}) : by_count(BFloat16{});
  }
}

// The bytes in the widest access that suits two buffers of such rows.
inline int32_t widest_word(const void* input, const void* output, int32_t row_bytes) {
  const uintptr_t bits =
      reinterpret_cast<uintptr_t>(input) | reinterpret_cast<uintptr_t>(output) | row_bytes | 16;
  return static_cast<int32_t>(bits & -bits);
}

inline ChannelOrder best_order(Dtype dtype, int32_t channels) {
  return {is_narrow(dtype) && channels % 8 == 0 ? channels / 2 : 0};
}

// As load_pack, and for the 4-byte values that go with a pack of 2-byte elements: their halves lie
// `gap` apart.
template <int kCount, class T>
TR_DEVICE Pack<T, kCount> load_packs(const T* address, int32_t gap = kPackSize<T>,
                                     Site site = Site::current()) {
  if constexpr (kCount <= kPackSize<T>) {
    return load_pack<kCount>(address, site);
  } else {
    const Pack<T, kCount / 2> halves[] = {load_pack<kCount / 2>(address, site),
                                          load_pack<kCount / 2>(address + gap, site)};
    Pack<T, kCount> whole;
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      whole[index] = halves[index / (kCount / 2)][index % (kCount / 2)];
    }
    return whole;
  }
}

// Stores value(0) to value(kCount - 1), in accesses of up to 16 bytes that start `gap` apart.
template <int kCount, class T, class Value>
TR_DEVICE void store_packs(T* address, const Value& value, int32_t gap = kPackSize<T>,
                           Site site = Site::current()) {
  constexpr int kStep = kCount < kPackSize<T> ? kCount : kPackSize<T>;
#pragma unroll
  for (int start = 0; start < kCount; start += kStep) {
    Pack<T, kStep> pack;
#pragma unroll
    for (int index = 0; index < kStep; ++index) pack[index] = static_cast<T>(value(start + index));
    store_pack(address + int64_t{start / kStep} * gap, pack, site);
  }
}

}  // namespace torchragged
