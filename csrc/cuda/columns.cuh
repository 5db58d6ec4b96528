// The CUDA loops of common/columns.h.
//
// A warp reduces one chunk of an image's rows for a tile of channels. An image of one chunk is
// finished there and then. The chunks of larger ones merge in a tree within the same launch: the
// last child to arrive at a node adds up all the children, in their order, and climbs on.
#pragma once

#include <bit>
#include <vector>

#include "common/activation.h"
#include "common/columns.h"
#include "cuda/rows.cuh"
#include "cuda/tickets.cuh"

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
constexpr int kRunLength = 32;  // What one thread takes of a chunk.
constexpr bool kLongRuns = false;
constexpr bool kFewLaunches = true;
constexpr int kFanBits = 4;  // A node of the tree has up to 16 children.

// The leaves are chunks of 2^span_bits rows, counted from each image's start. A node `bits` above
// them covers 2^bits chunks, and keeps its totals in the place of the first.
struct Tree {
  int32_t span_bits;
  int32_t tiles;       // Warps across a row.
  Total* totals;       // Of the chunks of images that have several.
  uint32_t* counters;  // For each node above the leaves and each tile, level by level.

  // Image i's nodes are numbered from (offset / span + i) on. That takes no table, and leaves
  // at most one number per image unused.
  TR_HD int64_t number(int32_t offset, int32_t image, int bits = 0) const {
    return (int64_t{offset} >> (span_bits + bits)) + image;
  }
  // An empty image has one too, which finishes it.
  TR_HD int32_t chunks(int32_t pixels) const {
    return pixels == 0 ? 1 : static_cast<int32_t>((int64_t{pixels - 1} >> span_bits) + 1);
  }
  // An image of several chunks has under two per `span` rows.
  TR_HD int64_t place(int32_t offset, int32_t chunk) const { return 2 * number(offset, 0) + chunk; }
  // How many warps the leaves take, or how many counters a level above them.
  TR_HD int64_t level_size(const Geometry& geometry, int bits) const {
    return number(geometry.pixels, geometry.count, bits) * tiles;
  }
};

// The chunk and the tile of channels that this warp takes, if `exists`.
struct WarpChunk {
  int32_t index, chunk, tile;
  Image image;
  bool exists;

  TR_DEVICE WarpChunk(const Geometry& geometry, const Tree& tree) {
    const int64_t warp = int64_t{blockIdx.x} * kReduceWarps + threadIdx.x / kWarpSize;
    const int64_t number = warp / tree.tiles;
    tile = static_cast<int32_t>(warp - number * tree.tiles);
    index = 0;
    for (int32_t high = geometry.count - 1; index < high;) {
      const int32_t middle = (index + high + 1) / 2;
      if (tree.number(geometry.images[middle].offset, middle) <= number) {
        index = middle;
      } else {
        high = middle - 1;
      }
    }
    image = geometry.images[index];
    chunk = static_cast<int32_t>(number - tree.number(image.offset, index));
    exists = chunk < tree.chunks(image.pixels);
  }
};

// Takes a chunk's totals, which `leaf(column)` gives, as far up the tree as this warp is the last.
template <class Reducer, class Leaf>
TR_DEVICE void climb(const Columns& columns, const Tree& tree, const WarpChunk& work,
                     const Reducer& reducer, int32_t first_channel, int32_t width,
                     const Leaf& leaf) {
  const int32_t last = tree.chunks(work.image.pixels) - 1;
  uint32_t* counters = tree.counters;
  int32_t children = 0;
#pragma unroll 1
  for (int bits = 0;; bits += kFanBits) {
    const int32_t first = work.chunk >> bits << bits;
    if (bits > 0) {
      children = min(((last - first) >> (bits - kFanBits)) + 1, 1 << kFanBits);
      const int64_t node = tree.number(work.image.offset, work.index, bits) + (work.chunk >> bits);
      if (!arrives_last(counters + node * tree.tiles + work.tile, children)) return;
      counters += tree.level_size(columns.geometry, bits);
    }
    const bool is_root = last >> bits == 0;
    const int64_t start = tree.place(work.image.offset, first) * columns.channels + first_channel;
#pragma unroll 1
    for (int column = threadIdx.x % kWarpSize; column < width; column += kWarpSize) {
      Total total = bits == 0 ? leaf(column) : load_handed_over(tree.totals + start + column);
#pragma unroll 5
      for (int child = 1; child < children; ++child) {
        const int64_t step = int64_t{child << (bits - kFanBits)} * columns.channels;
        total = Reducer::merge(total, load_handed_over(tree.totals + start + step + column));
      }
      if (is_root) {
        reducer.finish(columns, work.index, first_channel + column, total);
      } else {
        store_global(tree.totals + start + column, total);
      }
    }
    if (is_root) return;
  }
}

// A warp's runs in shared memory are [kCount][kRunPitch]; the padding avoids bank conflicts.
template <int kCount>
constexpr int kRunPitch = kWarpSize + 16 / kCount;

// A warp is 2^lane_bits packs wide, and its other threads (slots) take rows in turn. A reducer
// with one constant may give it as `constant(image, channel)`, and spare the launch of a table.
template <class T, int kCount, class Reducer>
__global__ void __launch_bounds__(kReduceWarps* kWarpSize, 3)
    reduce_kernel(Columns columns, Tree tree, int lane_bits, Reducer reducer) {
  using A = typename Reducer::Wide;
  using Reader = ColumnReader<T, kCount, Reducer>;
  constexpr int kRows = 2 * Reader::kRowsInFlight;
  const WarpChunk work(columns.geometry, tree);
  if (!work.exists) return;
  const int thread = threadIdx.x % kWarpSize, lanes = 1 << lane_bits,
            slots = kWarpSize >> lane_bits;
  const int32_t start = work.chunk << tree.span_bits, first_channel = work.tile * lanes * kCount;
  const int32_t rows = min(work.image.pixels - start, kRunLength * slots);
  const Shared<Pair<A>> shared;
  const int warp_start = threadIdx.x / kWarpSize * kCount * kRunPitch<kCount>;

  Reader reader{first_channel + (thread & (lanes - 1)) * kCount, {}};
  if (reader.channel < columns.channels) {
    if constexpr (!requires { reducer.constant(0, 0); }) {
      reader.load_constants(columns, work.index);
    } else {
#pragma unroll
      for (int index = 0; index < kCount; ++index) {
        reader.constants[0][index] = reducer.constant(work.index, reader.channel + index);
      }
    }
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
  climb(columns, tree, work, reducer, first_channel, width, [&](int column) {
    const auto slot_total = [&](int slot) {
      const int place = column % kCount * kRunPitch<kCount> + slot * lanes + column / kCount;
      const int32_t count = (rows - slot + slots - 1) >> (5 - lane_bits);
      return Reducer::total(shared.load(warp_start + place), count, start);
    };
    Total total = slot_total(0);
#pragma unroll 1
    for (int slot = 1; slot < min(slots, rows); ++slot)
      total = Reducer::merge(total, slot_total(slot));
    return total;
  });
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

// A launch leaves its counters at zero, and a stream runs one at a time. So they can be a table of
// zeros, which is uploaded once for each stream, and no launch has to clear them.
inline uint32_t* zeroed_counters(Context& context, int64_t count) {
  const std::vector<uint32_t> zeros(std::bit_ceil<uint64_t>(std::max<int64_t>(count, 1024)));
  return const_cast<uint32_t*>(context.upload(zeros.data(), std::ssize(zeros)));
}

inline Tree make_tree(Context& context, const Columns& columns, int span_bits, int32_t tiles) {
  const Geometry& geometry = columns.geometry;
  int32_t largest = 0;
  for (int32_t image = 0; image < geometry.count; ++image) {
    largest = std::max(largest, geometry.host[image].pixels);
  }
  Tree tree{span_bits, tiles, nullptr, nullptr};
  int64_t counters = 0;
  for (int bits = 0; (tree.chunks(largest) - 1) >> bits > 0; bits += kFanBits) {
    counters += tree.level_size(geometry, bits + kFanBits);
  }
  if (counters > 0) {
    tree.totals = context.scratch<Total>(tree.place(geometry.pixels, 0) * columns.channels);
    tree.counters = zeroed_counters(context, counters);
  }
  return tree;
}

template <class Reducer>
void reduce_columns(Context& context, const Columns& columns, const Reducer& reducer) {
  using A = typename Reducer::Wide;
  const auto run = [&]<class T>(T, auto count) {
    constexpr int kCount = decltype(count)::value;
    // Up to a cache line of each row.
    const uint32_t packs = columns.channels / kCount,
                   lanes = std::min(std::bit_ceil(packs), kCount > 1 ? 8u : 32u);
    const Tree tree = make_tree(context, columns, std::countr_zero(kRunLength * kWarpSize / lanes),
                                ceil_div(packs, lanes));
    const int64_t blocks = ceil_div<int64_t>(tree.level_size(columns.geometry, 0), kReduceWarps);
    constexpr int kSharedBytes = kReduceWarps * kCount * kRunPitch<kCount> * sizeof(Pair<A>);
    launch<reduce_kernel<T, kCount, Reducer>>(context,
                                              {{blocks}, kReduceWarps * kWarpSize, kSharedBytes},
                                              columns, tree, std::countr_zero(lanes), reducer);
  };
  dispatch_packs<A>(columns.dtype, columns.channels, is_aligned(columns), run);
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
