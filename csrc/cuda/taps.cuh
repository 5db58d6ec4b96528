// The CUDA loops of common/taps.h. A thread works out one output pixel's taps, and visits them with
// a few packs of channels.
#pragma once

#include <cmath>

#include "common/columns.h"
#include "common/taps.h"
#include "cuda/rows.cuh"

namespace torchragged {

// More than one, to spread the cost of the index logic and to have more loads in flight.
template <int kBytes>
constexpr int kThreadPacks = kBytes == 16 ? 2 : 4;

constexpr int kTapRounds = 4;

// Whether a map is one of volume.h, whose rows lie in slices.
template <class Map>
constexpr bool kIsStacked = requires(Map map) { map.rows(0); };

// An output pixel and the images that it belongs to.
struct TapCursor : ImageCursor {
  Image source{};
  int32_t row = 0, y = 0, x = 0;  // Within the output image.

  TR_DEVICE void move(const Mapping& mapping, int32_t output_row) {
    if (seek(mapping.target, output_row)) source = mapping.source.images[index];
    row = output_row - image.offset;
    y = static_cast<uint32_t>(row) / static_cast<uint32_t>(image.width);
    x = row - y * image.width;
  }

  template <class Map>
  TR_DEVICE auto rows(const Map& map) const {
    if constexpr (kIsStacked<Map>) {
      return map.rows(index);
    } else {
      return map.axis(index, 0, source.height, image.height);
    }
  }
  template <class Map>
  TR_DEVICE auto columns(const Map& map) const {
    return map.axis(index, 1, source.width, image.width);
  }
};

// What is known of one output element: a sum, or a maximum and its row.
template <class A>
struct alignas(2 * sizeof(A)) Gathered {
  A value;
  int32_t row;
};

// One tap of a pack of channels. The offsets are in elements.
template <class A>
struct TapAt {
  int64_t input, output;
  int32_t channel;
  int32_t input_row, output_row;  // Within their images.
  A weight;
};

template <class A>
struct SumTaps {
  using Wide = A;
  static constexpr double kInitial = 0;
  static constexpr bool kCarries = sizeof(A) == 4;

  template <class T, int kCount>
  TR_DEVICE void take(Gathered<A> (&sums)[kCount], const Pack<T, kCount>& values,
                      const TapAt<A>& tap) const {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      sums[index].value += tap.weight * static_cast<A>(values[index]);
    }
  }

  TR_DEVICE static Gathered<A> merge(Gathered<A> a, Gathered<A> b) {
    return {a.value + b.value, 0};
  }

  template <int kCount>
  TR_DEVICE void store_rows(const Gathered<A> (& /*sums*/)[kCount], int64_t /*output*/,
                            int32_t /*channel*/) const {}
};

template <class A, bool kTransposed>
struct RouteTaps : SumTaps<A> {
  static constexpr bool kCarries = false;  // Few of its taps are joined.
  const int32_t* indices;
  ChannelOrder order;

  template <class T, int kCount>
  TR_DEVICE void take(Gathered<A> (&sums)[kCount], const Pack<T, kCount>& values,
                      const TapAt<A>& tap) const {
    const int32_t shift = sizeof(T) == 2 ? order.shift(tap.channel) : 0;
    const auto chosen =
        load_packs<kCount>(indices + (kTransposed ? tap.input : tap.output) + shift, order.gap());
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      const bool joined = chosen[index] == (kTransposed ? tap.output_row : tap.input_row);
      sums[index].value += joined ? static_cast<A>(values[index]) : 0;
    }
  }
};

template <class A>
struct MaxTaps {
  using Wide = A;
  static constexpr double kInitial = -HUGE_VAL;
  static constexpr bool kCarries = false;
  int32_t* indices;
  ChannelOrder order;

  template <class T, int kCount>
  TR_DEVICE void take(Gathered<A> (&best)[kCount], const Pack<T, kCount>& values,
                      const TapAt<A>& tap) const {
    const bool first = best[0].row < 0;
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      const A value = static_cast<A>(values[index]);
      const bool replaces = first | replaces_maximum(value, best[index].value);
      best[index] = {replaces ? value : best[index].value,
                     replaces ? tap.input_row : best[index].row};
    }
  }

  TR_DEVICE static Gathered<A> merge(Gathered<A> a, Gathered<A> b) {
    const Gathered<A> early = a.row < b.row ? a : b, late = a.row < b.row ? b : a;
    return early.row < 0 || replaces_maximum(late.value, early.value) ? late : early;
  }

  template <int kCount>
  TR_DEVICE void store_rows(const Gathered<A> (&best)[kCount], int64_t output,
                            int32_t channel) const {
    if (indices == nullptr) return;
    store_packs<kCount>(
        indices + output + order.shift(channel), [&](int index) { return best[index].row; },
        order.gap());
  }
};

// Where there are too few outputs to fill the card, 2^y_bits by 2^x_bits threads share each one's
// taps, and a second kernel merges their parts.
template <class A>
struct Split {
  int32_t y_bits, x_bits;
  // [output pixels, parts, channels], with the n-th 16 bytes of every thread's pack side by side.
  Gathered<A>* parts;
  int32_t pack_size;

  TR_HD int32_t bits() const { return y_bits + x_bits; }
  TR_DEVICE int32_t place(int32_t channel, int32_t channels) const {
    const int32_t piece = min(pack_size, kPackSize<Gathered<A>>), within = channel % pack_size;
    return (within / piece * (channels / pack_size) + channel / pack_size) * piece + within % piece;
  }
};

// Three blocks leave a thread 80 registers, which from sm_100 on are too few for two accumulators.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr int kCarryingBlocks = 2;
#else
constexpr int kCarryingBlocks = 3;
#endif

// Whether a map's index logic takes more registers than three blocks leave.
template <class Map>
constexpr bool kCostlyMap = false;
template <class Map>
constexpr bool kCostlyMap<Transposed<Map>> = kCostlyMap<Map>;

template <class T, class Op, class Map>
constexpr int kGatherBlocks = sizeof(T) == 2 || kCostlyMap<Map>   ? 2
                              : Op::kCarries && Map::kManySources ? kCarryingBlocks
                                                                  : 3;

template <class T, int kCount, class Op, class Map, class A = typename Op::Wide>
__global__ void __launch_bounds__(kRowThreads, (kGatherBlocks<T, Op, Map>))
    gather_kernel(Mapping mapping, RowTiles tiles, Split<A> split, Op op, Map map) {
  constexpr int kPacks = kThreadPacks<kCount * sizeof(T)>;
  const RowThread thread(tiles);
  const int32_t channel = thread.first_pack * kCount, pack_step = tiles.lanes * kCount;
  const int64_t channels = mapping.channels;
  TapCursor at;
#pragma unroll 1
  for (int32_t item = thread.first_row; item < thread.end_row; item += tiles.slots) {
    const int32_t row = item >> split.bits(), y_parts = 1 << split.y_bits,
                  x_parts = 1 << split.x_bits;
    const Part y_part{(item >> split.x_bits) & (y_parts - 1), y_parts};
    const Part x_part{item & (x_parts - 1), x_parts};
    at.move(mapping, row);
    const int64_t output = row * channels + channel;
    Gathered<A> gathered[kPacks][kCount];
#pragma unroll
    for (int index = 0; index < kPacks * kCount; ++index) {
      gathered[index / kCount][index % kCount] = {A(Op::kInitial), -1};
    }
    constexpr bool kCarries = Op::kCarries && Map::kManySources;
    A totals[kPacks][kCount] = {};
    uint32_t taken = 0;
    const auto columns = at.columns(map);
    at.rows(map).sources(at.y, y_part, [&](int32_t y, A y_weight) {
      columns.sources(at.x, x_part, [&](int32_t x, A x_weight) {
        const int32_t input_row = y * at.source.width + x;
        const int64_t input = (at.source.offset + input_row) * channels + channel;
#pragma unroll
        for (int pack = 0; pack < kPacks; ++pack) {
          // A pack past the last channel reads the first one again, which saves a branch.
          const int32_t step = channel + pack * pack_step < mapping.channels ? pack * pack_step : 0;
          op.take(gathered[pack],
                  load_pack<kCount>(static_cast<const T*>(mapping.input) + input + step),
                  {input + step, output + step, channel + step, input_row, at.row,
                   y_weight * x_weight});
        }
        if (kCarries && ++taken % kTapsInRun == 0) {
#pragma unroll
          for (int index = 0; index < kPacks * kCount; ++index) {
            carry(totals[index / kCount][index % kCount],
                  gathered[index / kCount][index % kCount].value);
          }
        }
      });
    });
#pragma unroll
    for (int index = 0; kCarries && index < kPacks * kCount; ++index) {
      gathered[index / kCount][index % kCount].value += totals[index / kCount][index % kCount];
    }
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int32_t step = pack * pack_step, own = channel + step;
      if (own >= mapping.channels) break;
      if (Map::kManySources && split.parts) {
        constexpr int kStores = ceil_div(kCount, kPackSize<Gathered<A>>);
        store_packs<kCount>(
            split.parts + item * channels + own / kStores,
            [&](int index) { return gathered[pack][index]; }, mapping.channels / kStores);
      } else {
        store_packs<kCount>(static_cast<T*>(mapping.output) + output + step,
                            [&](int index) { return gathered[pack][index].value; });
        op.store_rows(gathered[pack], output + step, own);
      }
    }
  }
}

// A block merges this many channels of one output, which fill whole sectors of parts and indices.
constexpr int kPartLanes = 16, kPartWays = kRowThreads / kPartLanes;

template <class Op, class A = typename Op::Wide>
__global__ void __launch_bounds__(kRowThreads)
    merge_parts_kernel(Mapping mapping, Dtype dtype, Split<A> split, Op op) {
  const int32_t channels = mapping.channels, blocks_across = ceil_div(channels, kPartLanes);
  const int64_t row = blockIdx.x / blocks_across;
  const int32_t channel = blockIdx.x % blocks_across * kPartLanes + threadIdx.x % kPartLanes;
  const int32_t parts = channel < channels ? 1 << split.bits() : 0;
  const int32_t place = split.place(channel, channels);
  Gathered<A> merged[] = {{A(Op::kInitial), -1}};
  A total = 0;
#pragma unroll 4
  for (int32_t part = threadIdx.x / kPartLanes; part < parts; part += kPartWays) {
    const int64_t item = (row << split.bits()) + part;
    merged[0] = Op::merge(merged[0], load_global(split.parts + item * channels + place));
    if (Op::kCarries) carry(total, merged[0].value);
  }
  if (Op::kCarries) merged[0].value += total;
  const Shared<Gathered<A>> shares;
  shares.store(threadIdx.x, merged[0]);
  sync_block();
  if (threadIdx.x >= kPartLanes || channel >= channels) return;
  for (int way = 1; way < kPartWays; ++way) {
    merged[0] = Op::merge(merged[0], shares.load(way * kPartLanes + threadIdx.x));
  }
  store_any(mapping.output, dtype, row * channels + channel, merged[0].value);
  op.store_rows(merged, row * channels + channel, channel);
}

// Judges a window's size by how much the op shrinks an image.
template <class A>
Split<A> plan_split(Context& context, const Mapping& mapping, int64_t threads) {
  constexpr int kMostBits = 6;    // Times the largest dilation, this fits 32 bits.
  constexpr int kLeastTaps = 16;  // Per thread.
  const int64_t wanted = threads_to_fill(context);
  Split<A> split{};
  int64_t height = 0, width = 0;
  for (int32_t index = 0; threads < wanted && index < mapping.source.count; ++index) {
    const Image &in = mapping.source.host[index], &out = mapping.target.host[index];
    height = std::max<int64_t>(height, in.height / out.height);
    width = std::max<int64_t>(width, in.width / out.width);
  }
  while (threads << split.bits() < wanted && height * width >> split.bits() >= 2 * kLeastTaps) {
    const int64_t tall = split.y_bits < kMostBits ? height >> split.y_bits : 0;
    const int64_t wide = split.x_bits < kMostBits ? width >> split.x_bits : 0;
    if (std::max(tall, wide) < 2) break;
    ++(tall >= wide ? split.y_bits : split.x_bits);
  }
  if (split.bits() == 0) return split;
  const int64_t items = int64_t{mapping.target.pixels} << split.bits();
  split.parts = context.scratch<Gathered<A>>(items * mapping.channels);
  return split;
}

template <class Op, class Map>
void gather(Context& context, const Mapping& mapping, Dtype dtype, const Op& op, const Map& map,
            const int32_t* indices) {
  using A = typename Op::Wide;
  Split<A> split{};
  const auto run = [&]<class T>(T, auto count) {
    constexpr int kCount = decltype(count)::value;
    const auto tile = [&] {
      return RowTiles(context, mapping.target.pixels << split.bits(), mapping.channels / kCount,
                      kThreadPacks<kCount * sizeof(T)>, kTapRounds);
    };
    // The split depends on the whole batch, and changes how a sum is rounded.
    const bool keeps_order = std::is_same_v<Op, SumTaps<A>> && context.option("exact");
    if (Map::kManySources && !keeps_order)
      split = plan_split<A>(context, mapping, tile().threads());
    split.pack_size = kCount;
    const RowTiles tiles = tile();
    launch<gather_kernel<T, kCount, Op, Map>>(context, tiles.shape(), mapping, tiles, split, op,
                                              map);
  };
  dispatch_packs<A>(dtype, mapping.channels, all_aligned(mapping.input, mapping.output, indices),
                    run);
  if (split.parts == nullptr) return;
  const int64_t blocks = int64_t{mapping.target.pixels} * ceil_div(mapping.channels, kPartLanes);
  launch<merge_parts_kernel<Op>>(context,
                                 {{blocks}, kRowThreads, kRowThreads * sizeof(Gathered<A>)},
                                 mapping, dtype, split, op);
}

template <class A, class Map>
void sum_taps(Context& context, const Mapping& mapping, Dtype dtype, const Map& map) {
  gather(context, mapping, dtype, SumTaps<A>{}, map, nullptr);
}

// With one output for each image, the indices may be those of ImageMax.
inline ChannelOrder index_order(const Geometry& pooled, Dtype dtype, int32_t channels) {
  return pooled.pixels == pooled.count ? ChannelOrder{} : best_order(dtype, channels);
}

template <class Map>
void max_taps(Context& context, const Mapping& mapping, Dtype dtype, const Map& map,
              int32_t* indices) {
  const ChannelOrder order = index_order(mapping.target, dtype, mapping.channels);
  dispatch_wide(dtype, [&]<class A>(A) {
    gather(context, mapping, dtype, MaxTaps<A>{indices, order}, map, indices);
  });
}

template <bool kTransposed, class Map>
void route_taps(Context& context, const Mapping& mapping, Dtype dtype, const Map& map,
                const int32_t* indices) {
  const ChannelOrder order =
      index_order(kTransposed ? mapping.source : mapping.target, dtype, mapping.channels);
  dispatch_wide(dtype, [&]<class A>(A) {
    gather(context, mapping, dtype, RouteTaps<A, kTransposed>{{}, indices, order}, map, indices);
  });
}

// A Word is as many bytes of a pixel as its size and alignment allow.
template <class Word, class Map>
__global__ void __launch_bounds__(kRowThreads)
    copy_kernel(Mapping mapping, RowTiles tiles, Word fill, Map map) {
  constexpr int kPacks = kThreadPacks<sizeof(Word)>;
  const RowThread thread(tiles);
  const Word* input = static_cast<const Word*>(mapping.input) + thread.first_pack;
  Word* output = static_cast<Word*>(mapping.output) + thread.first_pack;
  const auto exists = [&](int pack) {
    return thread.first_pack + pack * tiles.lanes < tiles.packs;
  };
  TapCursor at;
#pragma unroll 1
  for (int32_t row = thread.first_row; row < thread.end_row; row += tiles.slots) {
    at.move(mapping, row);
    const int32_t y = at.rows(map).source(at.y), x = at.columns(map).source(at.x);
    const int64_t from = int64_t{at.source.offset + y * at.source.width + x} * tiles.packs;
    Word words[kPacks];
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      words[pack] = fill;
      if (y >= 0 && x >= 0 && exists(pack))
        words[pack] = load_global(input + from + pack * tiles.lanes);
    }
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (exists(pack))
        store_global(output + int64_t{row} * tiles.packs + pack * tiles.lanes, words[pack]);
    }
  }
}

template <class Map>
void copy_taps(Context& context, const Mapping& mapping, const AnyElement& fill, const Map& map) {
  const int32_t pixel_bytes = mapping.channels * fill.size;
  const int32_t word_bytes = widest_word(mapping.input, mapping.output, pixel_bytes);
  dispatch_size(std::max(word_bytes, fill.size), [&]<class Word>(Word) {
    Pack<unsigned char, sizeof(Word)> pattern;
    for (size_t byte = 0; byte < sizeof(Word); ++byte) pattern[byte] = fill.bytes[byte % fill.size];
    const RowTiles tiles(context, mapping.target.pixels, pixel_bytes / sizeof(Word),
                         kThreadPacks<sizeof(Word)>, kTapRounds);
    launch<copy_kernel<Word, Map>>(context, tiles.shape(), mapping, tiles, bit_cast<Word>(pattern),
                                   map);
  });
}

}  // namespace torchragged
