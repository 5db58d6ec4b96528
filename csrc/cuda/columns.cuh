// The CUDA loops of common/columns.h.
//
// A warp reduces one chunk of an image's rows for a tile of channels. An image of one chunk is
// finished there and then; the chunks of larger ones merge in a tree, one launch per level.
#pragma once

#include <bit>

#include "common/activation.h"
#include "common/columns.h"
#include "cuda/rows.cuh"

namespace torchragged {

// kCount neighbouring columns of one thread.
template <class T, int kCount, class Formula>
struct ColumnReader {
  using A = typename Formula::Wide;
  using OtherType = std::conditional_t<Formula::kOther == Other::kWide, A, T>;
  // Rows whose loads are issued before the first is used.
  static constexpr int kRowsInFlight = Formula::kOther == Other::kNone ? 4 : 2;

  struct Row {
    Pack<T, kCount> x;
    Pack<OtherType, kCount> other;
  };

  int32_t channel;
  Pack<A, kCount> constants[kMaxTables];

  TR_DEVICE void load_constants(const Columns& columns, int32_t image) {
#pragma unroll
    for (int table = 0; table < Formula::kTables; ++table) {
      if (const A* values = static_cast<const A*>(columns.tables[table])) {
        constants[table] = load_packs<kCount>(values + columns.table_cell(image, channel),
                                              columns.table_order.gap());
      } else {
        constants[table] = repeated(A(absent_constant(table)));
      }
    }
  }

  TR_DEVICE Row load(const Columns& columns, int32_t row) const {
    const int64_t start = columns.cell(row, channel);
    Row loaded{load_pack<kCount>(static_cast<const T*>(columns.x) + start), {}};
    const auto* other = static_cast<const OtherType*>(columns.other);
    if (Formula::kOther == Other::kWide && columns.other_has_one_channel) {
      loaded.other = repeated(load_global(other + row));
    } else if (Formula::kOther != Other::kNone) {
      loaded.other = load_packs<kCount>(other + start);
    }
    return loaded;
  }

  TR_DEVICE Element<A> at(const Row& row, int index) const {
    Element<A> element{static_cast<A>(row.x[index]), static_cast<A>(row.other[index]), {}};
#pragma unroll
    for (int table = 0; table < Formula::kTables; ++table) {
      element.constants[table] = constants[table][index];
    }
    return element;
  }

  template <class Value>
  TR_DEVICE static Pack<Value, kCount> repeated(Value value) {
    Pack<Value, kCount> pack;
#pragma unroll
    for (int index = 0; index < kCount; ++index) pack[index] = value;
    return pack;
  }
};

template <class T, int kCount, class Formula>
__global__ void __launch_bounds__(kRowThreads, 2)
    map_kernel(Columns columns, RowTiles tiles, Formula formula, T* output) {
  using Reader = ColumnReader<T, kCount, Formula>;
  constexpr int kRows = Reader::kRowsInFlight;
  const RowThread thread(tiles);
  Reader reader{thread.first_pack * kCount, {}};
  ImageCursor cursor;
  for (int32_t first = thread.first_row; first < thread.end_row; first += kRows * tiles.slots) {
    typename Reader::Row rows[kRows] = {};
#pragma unroll
    for (int step = 0; step < kRows; ++step) {
      const int32_t row = first + step * tiles.slots;
      if (row < thread.end_row) rows[step] = reader.load(columns, row);
    }
#pragma unroll
    for (int step = 0; step < kRows; ++step) {
      const int32_t row = first + step * tiles.slots;
      if (row >= thread.end_row) break;
      if (cursor.seek(columns.geometry, row)) reader.load_constants(columns, cursor.index);
      store_packs<kCount>(output + columns.cell(row, reader.channel),
                          [&](int index) { return formula(reader.at(rows[step], index)); });
    }
  }
}

constexpr int kReduceWarps = 4;
constexpr int kRunLength = 32;  // What one thread takes, at any level.
constexpr bool kLongRuns = false;
constexpr int kMergeLanes = 4;  // Channels in a merging warp.
constexpr int kMergeSlots = kWarpSize / kMergeLanes;

// One level of the tree. Its chunks are `span` rows long, counted from each image's start.
struct Level {
  int32_t span_bits;
  int32_t tiles;  // Warps across a row.
  Total* totals;  // Of the chunks of images that have several.

  // Image i's chunks are numbered from (offset / span + i) on. That takes no table, and leaves
  // at most one number per image unused.
  TR_HD int64_t number(int32_t offset, int32_t image) const {
    return (int64_t{offset} >> span_bits) + image;
  }
  // An empty image has one too, which finishes it.
  TR_HD int32_t chunks(int32_t pixels) const {
    return pixels == 0 ? 1 : static_cast<int32_t>((int64_t{pixels - 1} >> span_bits) + 1);
  }
  // An image of several chunks has under two per `span` rows.
  TR_HD int64_t place(int32_t offset, int32_t chunk) const { return 2 * number(offset, 0) + chunk; }

  LaunchShape shape(const Geometry& geometry, int shared_bytes) const {
    const int64_t warps = number(geometry.pixels, geometry.count) * tiles;
    return {{ceil_div<int64_t>(warps, kReduceWarps)}, kReduceWarps * kWarpSize, shared_bytes};
  }
};

// The chunk and the tile of channels that this warp takes, if `exists`.
struct WarpChunk {
  int32_t index, chunk, tile;
  Image image;
  bool exists;

  TR_DEVICE WarpChunk(const Geometry& geometry, const Level& level) {
    const int64_t warp = int64_t{blockIdx.x} * kReduceWarps + threadIdx.x / kWarpSize;
    const int64_t number = warp / level.tiles;
    tile = static_cast<int32_t>(warp - number * level.tiles);
    index = 0;
    for (int32_t high = geometry.count - 1; index < high;) {
      const int32_t middle = (index + high + 1) / 2;
      if (level.number(geometry.images[middle].offset, middle) <= number) {
        index = middle;
      } else {
        high = middle - 1;
      }
    }
    image = geometry.images[index];
    chunk = static_cast<int32_t>(number - level.number(image.offset, index));
    exists = chunk < level.chunks(image.pixels);
  }

  template <class Reducer>
  TR_DEVICE void deliver(const Columns& columns, const Level& level, const Reducer& reducer,
                         int32_t channel, Total total) const {
    if (level.chunks(image.pixels) == 1) return reducer.finish(columns, index, channel, total);
    store_global(level.totals + level.place(image.offset, chunk) * columns.channels + channel,
                 total);
  }
};

// A warp's runs in shared memory are [kCount][kRunPitch]; the padding avoids bank conflicts.
template <int kCount>
constexpr int kRunPitch = kWarpSize + 16 / kCount;

// A warp is 2^lane_bits packs wide, and its other threads (slots) take rows in turn.
template <class T, int kCount, class Reducer>
__global__ void __launch_bounds__(kReduceWarps* kWarpSize, 3)
    reduce_kernel(Columns columns, Level level, int lane_bits, Reducer reducer) {
  using A = typename Reducer::Wide;
  using Reader = ColumnReader<T, kCount, Reducer>;
  constexpr int kRows = 2 * Reader::kRowsInFlight;
  const WarpChunk work(columns.geometry, level);
  if (!work.exists) return;
  const int thread = threadIdx.x % kWarpSize, lanes = 1 << lane_bits,
            slots = kWarpSize >> lane_bits;
  const int32_t start = work.chunk << level.span_bits, first_channel = work.tile * lanes * kCount;
  const int32_t rows = min(work.image.pixels - start, kRunLength * slots);
  const Shared<Pair<A>> shared;
  const int warp_start = threadIdx.x / kWarpSize * kCount * kRunPitch<kCount>;

  Reader reader{first_channel + (thread & (lanes - 1)) * kCount, {}};
  if (reader.channel < columns.channels) {
    reader.load_constants(columns, work.index);
    typename Reader::Row center{};
    if (Reducer::kCentered && rows > 0) center = reader.load(columns, work.image.offset);
    Pair<A> runs[kCount];
#pragma unroll
    for (int index = 0; index < kCount; ++index) runs[index] = {A(Reducer::kInitial), 0};
    A taken = 0;
    for (int32_t first = thread >> lane_bits; first < rows; first += kRows * slots) {
      typename Reader::Row loaded[kRows] = {};
#pragma unroll
      for (int step = 0; step < kRows; ++step) {
        const int32_t row = first + step * slots;
        if (row < rows) loaded[step] = reader.load(columns, work.image.offset + start + row);
      }
#pragma unroll
      for (int step = 0; step < kRows; ++step) {
        const int32_t row = first + step * slots;
        if (row >= rows) break;
        const Step<A> where{static_cast<A>(row), 1 / ++taken};
#pragma unroll
        for (int index = 0; index < kCount; ++index) {
          Element<A> element = reader.at(loaded[step], index);
          if (Reducer::kCentered) element.x -= static_cast<A>(center.x[index]);
          reducer.add(runs[index], element, where);
        }
      }
    }
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      shared.store(warp_start + index * kRunPitch<kCount> + thread, runs[index]);
    }
  }
  sync_warp();

  // Now a thread takes a channel, and merges the slots' runs.
  const int32_t width = min(lanes * kCount, columns.channels - first_channel);
#pragma unroll 1
  for (int column = thread; column < width; column += kWarpSize) {
    const auto slot_total = [&](int slot) {
      const int place = column % kCount * kRunPitch<kCount> + slot * lanes + column / kCount;
      const int32_t count = (rows - slot + slots - 1) >> (5 - lane_bits);
      return Reducer::total(shared.load(warp_start + place), count, start);
    };
    Total total = slot_total(0);
#pragma unroll 1
    for (int slot = 1; slot < min(slots, rows); ++slot)
      total = Reducer::merge(total, slot_total(slot));
    work.deliver(columns, level, reducer, first_channel + column, total);
  }
}

template <class Reducer>
__global__ void __launch_bounds__(kReduceWarps* kWarpSize, 8)
    merge_kernel(Columns columns, Level below, Level level, Reducer reducer) {
  const WarpChunk work(columns.geometry, level);
  if (!work.exists || below.chunks(work.image.pixels) == 1) return;
  const int thread = threadIdx.x % kWarpSize;
  const int32_t channel = work.tile * kMergeLanes + thread % kMergeLanes;
  const int32_t first = work.chunk * kMergeSlots * kRunLength;
  const int32_t end = min(first + kMergeSlots * kRunLength, below.chunks(work.image.pixels));
  // This changes no sum, and loses to any maximum since no row is as late.
  Total total{Reducer::kInitial, Reducer::kInitial == 0 ? 0.0 : kMaxPixels};
  if (channel < columns.channels) {
#pragma unroll 8
    for (int32_t chunk = first + thread / kMergeLanes; chunk < end; chunk += kMergeSlots) {
      const int64_t place = below.place(work.image.offset, chunk) * columns.channels + channel;
      total = Reducer::merge(total, load_global(below.totals + place));
    }
  }
#pragma unroll
  for (int mask = kMergeLanes; mask < kWarpSize; mask *= 2) {
    total =
        Reducer::merge(total, {shuffle_xor(total.first, mask), shuffle_xor(total.second, mask)});
  }
  if (thread < kMergeLanes && channel < columns.channels) {
    work.deliver(columns, level, reducer, channel, total);
  }
}

template <class Task>
__global__ void __launch_bounds__(kRowThreads)
    item_kernel(int64_t count, int32_t items, Task task) {
  const int64_t index = int64_t{blockIdx.x} * kRowThreads + threadIdx.x;
  if (index < count) task(static_cast<int32_t>(index / items), static_cast<int32_t>(index % items));
}

inline bool is_aligned(const Columns& columns) {
  const auto aligned = [](const void* table) { return all_aligned(table); };
  return all_aligned(columns.x, columns.other_has_one_channel ? nullptr : columns.other) &&
         std::all_of(columns.tables, columns.tables + kMaxTables, aligned);
}

template <class Reducer>
void reduce_columns(Context& context, const Columns& columns, const Reducer& reducer) {
  using A = typename Reducer::Wide;
  const Geometry& geometry = columns.geometry;
  int32_t largest = 0;
  for (int32_t image = 0; image < geometry.count; ++image) {
    largest = std::max(largest, geometry.host[image].pixels);
  }
  const auto make_level = [&](int span_bits, int32_t tiles) {
    Level made{span_bits, tiles, nullptr};
    if (made.chunks(largest) > 1) {
      made.totals = context.scratch<Total>(made.place(geometry.pixels, 0) * columns.channels);
    }
    return made;
  };
  Level level{};
  dispatch_packs<A>(
      columns.dtype, columns.channels, is_aligned(columns), [&]<class T>(T, auto count) {
        constexpr int kCount = decltype(count)::value;
        // Up to a cache line of each row.
        const uint32_t packs = columns.channels / kCount,
                       lanes = std::min(std::bit_ceil(packs), kCount > 1 ? 8u : 32u);
        level =
            make_level(std::countr_zero(kRunLength * kWarpSize / lanes), ceil_div(packs, lanes));
        constexpr int kSharedBytes = kReduceWarps * kCount * kRunPitch<kCount> * sizeof(Pair<A>);
        launch<reduce_kernel<T, kCount, Reducer>>(context, level.shape(geometry, kSharedBytes),
                                                  columns, level, std::countr_zero(lanes), reducer);
      });
  while (level.totals != nullptr) {
    const Level below = level;
    level = make_level(below.span_bits + std::countr_zero(uint32_t{kMergeSlots * kRunLength}),
                       ceil_div(columns.channels, kMergeLanes));
    launch<merge_kernel<Reducer>>(context, level.shape(geometry, 0), columns, below, level,
                                  reducer);
  }
}

template <class Formula>
void map_columns(Context& context, const Columns& columns, const Formula& formula, void* output) {
  const auto run = [&]<class T>(T, auto count) {
    constexpr int kCount = decltype(count)::value;
    const RowTiles tiles(context, columns.geometry.pixels, columns.channels / kCount, 1, 16);
    launch<map_kernel<T, kCount, Formula>>(context, tiles.shape(), columns, tiles, formula,
                                           static_cast<T*>(output));
  };
  const bool aligned = is_aligned(columns) && all_aligned(output);
  dispatch_packs<typename Formula::Wide>(columns.dtype, columns.channels, aligned, run);
}

template <class Task>
void for_each_item(Context& context, int32_t images, int32_t items, const Task& task) {
  const int64_t count = int64_t{images} * items;
  launch<item_kernel<Task>>(context, {{ceil_div<int64_t>(count, kRowThreads)}, kRowThreads}, count,
                            items, task);
}

// Calls body with the activation as a constant if there is none, and else with kCount: the choice
// is then made per element, which keeps the build short.
template <class A, class Body>
void dispatch_activation(Activation activation, const Body& body) {
  if constexpr (std::is_same_v<A, float>) {
    if (activation == Activation::kNone) {
      return body(std::integral_constant<Activation, Activation::kNone>{});
    }
  }
  body(std::integral_constant<Activation, Activation::kCount>{});
}

}  // namespace torchragged
