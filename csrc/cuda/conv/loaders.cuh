// The copies that fill one operand of a stage, a step further along the summed axis at each call.
#pragma once

#include "cuda/conv/gather.cuh"
#include "cuda/conv/tile.cuh"
#include "cuda/ptx.cuh"

namespace torchragged::conv {

constexpr int kStemChannels = 4;

// One copy moves 16 bytes past L1, or for a stem one pixel of 4 channels, which its neighbours'
// windows find in L1 again.
template <class T, bool kStem>
struct Unit {
  using Element = T;
  static constexpr int kElements = kStem ? kStemChannels : kPackSize<T>,
                       kBytes = kElements * sizeof(T);

  TR_DEVICE static void copy(int offset, uintptr_t source, bool valid) {
    copy_async<kBytes, kStem>(offset, source, valid);
  }
};

// Shares out an operand's units. Neighbouring threads fill a row of a panel, and each thread does
// so in a few rows of every panel.
template <class Layout, class Unit, int kThreads>
struct Share {
  static constexpr int kLanes = Layout::kPitch / Unit::kBytes, kRowsAtOnce = kThreads / kLanes;
  static constexpr int kRows = Layout::kRows / kRowsAtOnce;
  static constexpr int kPanelElements = kLanes * Unit::kElements;
  // Rows that lie along the summed axis are neighbours, so that they belong to one tap.
  static constexpr int kRowStep = Layout::kAlongDepth ? kRowsAtOnce : 1;
  static_assert(kRows >= 1 && Layout::kRows % kRowsAtOnce == 0 && kRowsAtOnce % 8 == 0);

  TR_DEVICE static int row() { return threadIdx.x / kLanes * (Layout::kAlongDepth ? 1 : kRows); }
  TR_DEVICE static int element() { return threadIdx.x % kLanes * Unit::kElements; }

  TR_DEVICE static int offset(int i, int panel = 0) {
    const int byte = threadIdx.x % kLanes * Unit::kBytes;
    if constexpr (Layout::kAlongDepth) {
      return Layout::offset(row(), byte) + i * kRowStep * Layout::kPitch;
    } else {
      return Layout::offset(row() + i, byte) + panel * Layout::kPanelBytes;
    }
  }

  // Copies this thread's part of a plain matrix, of which `rows` by `elements` are left from
  // `address` on.
  TR_DEVICE static void copy(int base, uintptr_t address, int64_t pitch, int rows, int elements) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int panel = 0; panel < Layout::kPanels; ++panel) {
        Unit::copy(base + offset(i, panel), address + panel * Layout::kPitch,
                   i * kRowStep < rows && panel * kPanelElements < elements);
      }
      address += kRowStep * pitch;
    }
  }
};

// A thread's place among the taps and channels of a phase, which moves kDepth elements a step.
template <bool kVolume, int kDepth>
struct Walk {
  int taps_y, taps_x;
  int end;  // Of the outermost axis.
  Cursor cursor, step;

  TR_DEVICE Walk(const Gather& gather, const Phase& taps, int start)
      : taps_y(max(taps.y.count, 1)),
        taps_x(max(taps.x.count, 1)),
        end(taps.x.count == 0 || (kVolume && taps.y.count == 0)
                ? 0
                : (kVolume ? taps.z : taps.y).count),
        cursor(Cursor::at<kVolume>(start, taps_y, taps_x, gather.channels)),
        step(Cursor::at<kVolume>(kDepth, taps_y, taps_x, gather.channels)) {}

  TR_DEVICE bool has_tap() const { return (kVolume ? cursor.z : cursor.y) < end; }

  // In the weight.
  TR_DEVICE static int first_tap(const Gather& gather, const Phase& taps) {
    return (taps.z.first * gather.y.window.kernel + taps.y.first) * gather.x.window.kernel +
           taps.x.first;
  }

  // Unsigned, since a cursor past the end may overflow; nothing is read there.
  TR_DEVICE uint32_t taps_from_first(const Gather& gather) const {
    const uint32_t width = gather.x.window.kernel;
    return cursor.z * (gather.z.period * (gather.y.window.kernel * width)) +
           cursor.y * (gather.y.period * width) + cursor.x * (1u * gather.x.period);
  }

  TR_DEVICE void advance(const Gather& gather) {
    cursor.advance<kVolume>(step, taps_y, taps_x, gather.channels.divisor);
  }
};

#if (defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000) || defined(TR_EMULATE_BLACKWELL)
constexpr bool kShortOfRegisters = true;  // The same code takes more of them on Blackwell.
#else
constexpr bool kShortOfRegisters = false;
#endif

// The left operand of the forward pass and the input gradient: fixed pixels, moving taps. A thread
// keeps up to kMostKept windows in registers; with more, it reads them from the table at each step.
template <bool kVolume, class Layout, class Unit, int kThreads, int kMostKept>
struct WindowLoader {
  using T = typename Unit::Element;
  using Mine = Share<Layout, Unit, kThreads>;
  static constexpr bool kKeeps = Mine::kRows <= kMostKept && !kShortOfRegisters;
  using Table = RowTable<kVolume, Layout::kRows>;
  Walk<kVolume, Layout::kRowBytes / sizeof(T)> walk;
  Table table;
  Row reaches[Mine::kRows];

  TR_DEVICE WindowLoader(const Gather& gather, const Phase& taps, Table rows)
      : walk(gather, taps, Mine::element()), table(rows) {
    if (kKeeps) read_table();
  }

  TR_DEVICE void read_table() {
#pragma unroll
    for (int i = 0; i < Mine::kRows; ++i) reaches[i] = table.load(Mine::row() + i * Mine::kRowStep);
  }

  TR_DEVICE void fetch(const Gather& gather, int group, int base) {
    if (!kKeeps && !kShortOfRegisters) read_table();
    const Tap tap = gather.tap<T>(walk.cursor, group);
#pragma unroll
    for (int i = 0; i < Mine::kRows; ++i) {
      if (kShortOfRegisters) reaches[i] = table.load(Mine::row() + i * Mine::kRowStep);
      Unit::copy(base + Mine::offset(i), gather.address<kVolume>(reaches[i], tap),
                 Gather::inside<kVolume>(reaches[i], tap));
    }
    walk.advance(gather);
  }
};

// Weights as [group][out channel][tap z][tap y][tap x][in channel]. A copy may pad both counts.
struct Filters {
  uintptr_t data;
  int outputs, inputs;  // Of one group.
  uint32_t depth;       // Taps times inputs.
};

// The right operand of the forward pass: each output channel's filter is a row.
template <class Layout, class Unit, int kThreads>
struct FilterLoader {
  using T = typename Unit::Element;
  using Mine = Share<Layout, Unit, kThreads>;
  uintptr_t address;
  int rows, elements;

  TR_DEVICE FilterLoader(const Gather&, const Filters& filters, const Phase&, int group, int column)
      : rows(filters.outputs - column - Mine::row()), elements(filters.depth - Mine::element()) {
    const int64_t filter = group * filters.outputs + column + Mine::row();
    address = filters.data + (filter * filters.depth + Mine::element()) * sizeof(T);
  }

  TR_DEVICE void fetch(const Gather&, const Filters& filters, int base) {
    Mine::copy(base, address, int64_t{filters.depth} * sizeof(T), rows, elements);
    address += Layout::kRowBytes;
    elements -= Layout::kRowBytes / sizeof(T);
  }
};

// The right operand of the input gradient, from the same weights: each (tap, output channel) is a
// row of input channels, and the phase's taps run backwards.
template <bool kVolume, class Layout, class Unit, int kThreads>
struct ReversedFilterLoader {
  using T = typename Unit::Element;
  using Mine = Share<Layout, Unit, kThreads>;
  static_assert(Unit::kElements % Mine::kRows == 0, "a thread's rows must belong to one tap");
  Walk<kVolume, Layout::kRows> walk;
  uintptr_t first_tap;
  int elements;

  TR_DEVICE ReversedFilterLoader(const Gather& gather, const Filters& filters, const Phase& taps,
                                 int group, int column)
      : walk(gather, taps, Mine::row()), elements(filters.inputs - column - Mine::element()) {
    const int within = walk.first_tap(gather, taps) * filters.inputs + column;
    const int64_t filter = int64_t{group} * filters.outputs;
    first_tap = filters.data + (filter * filters.depth + within + Mine::element()) * sizeof(T);
  }

  TR_DEVICE void fetch(const Gather& gather, const Filters& filters, int base) {
    const uint32_t filter = walk.cursor.channel;
    const uint32_t elements_back = walk.taps_from_first(gather) * filters.inputs;
    const uint64_t element = uint64_t{filter} * filters.depth - elements_back;
    Mine::copy(base, first_tap + element * sizeof(T), int64_t{filters.depth} * sizeof(T),
               walk.has_tap() ? Mine::kRows : 0, elements);
    walk.advance(gather);
  }
};

// The right operand of either pass, from weights that do not lie in whole, aligned units. No
// asynchronous copy is as small as 2 bytes, so such elements wait in registers from `fetch` to
// `store`, while a step's products cover their loads.
template <class Layout, class T, int kThreads>
struct ElementFilterLoader {
  static constexpr bool kForward = Layout::kAlongDepth;
  static constexpr int kSize = sizeof(T), kRowElements = Layout::kRowBytes / kSize;
  static constexpr int kDepth = kForward ? kRowElements : Layout::kRows;
  // A thread has kDeep neighbouring places of one tap, in each of kWide columns kLanes apart.
  static constexpr int kDeep = kForward ? 1 : kPackSize<T>, kLanes = kThreads * kDeep / kDepth;
  static constexpr int kWide = (kForward ? Layout::kRows : kRowElements) / kLanes;
  static_assert(kDeep * kWide * kThreads * kSize == Layout::kBytes);

  // Neighbouring threads take neighbouring input channels.
  TR_DEVICE static int place() {
    return kForward ? threadIdx.x % kDepth : threadIdx.x / kLanes * kDeep;
  }
  TR_DEVICE static int lane() { return kForward ? threadIdx.x / kDepth : threadIdx.x % kLanes; }
  TR_DEVICE static int offset(int i, int j) {
    const int column = lane() + j * kLanes;
    return kForward ? Layout::offset(column, place() * kSize)
                    : Layout::offset(place() + i, column * kSize);
  }

  Walk<false, kDepth> walk;
  uintptr_t first_tap;
  int columns, stage = 0;
  uint32_t held[kDeep][kWide] = {};

  TR_DEVICE ElementFilterLoader(const Gather& gather, const Filters& filters, const Phase& taps,
                                int group, int column)
      : walk(gather, taps, place()),
        columns((kForward ? filters.outputs : filters.inputs) - column - lane()) {
    const int64_t filter = group * filters.outputs + (kForward ? column + lane() : 0);
    const int within =
        walk.first_tap(gather, taps) * filters.inputs + (kForward ? 0 : column + lane());
    first_tap = filters.data + (filter * filters.depth + within) * kSize;
  }

  TR_DEVICE void fetch(const Gather& gather, const Filters& filters, int base) {
    const int channel = walk.cursor.channel;
    const int channels =
        walk.has_tap() ? (kForward ? filters.inputs : filters.outputs) - channel : 0;
    const uint64_t depth = filters.depth;
    const uint32_t taps = walk.taps_from_first(gather) * filters.inputs;
    const uintptr_t first =
        first_tap + (kForward ? uint64_t{taps + channel} : channel * depth - taps) * kSize;
#pragma unroll
    for (int i = 0; i < kDeep; ++i) {
      const int present = i < channels ? columns : 0;
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        const uint32_t across = j * kLanes * kSize, down = i * kSize;
        const uintptr_t source = first + (kForward ? across * depth : down * depth + across);
        if constexpr (kSize == 2) {
          held[i][j] = load_short_or_zero(source, j * kLanes < present);
        } else {
          copy_async<kSize, true>(base + offset(i, j), source, j * kLanes < present);
        }
      }
    }
    stage = base;
    walk.advance(gather);
  }

  TR_DEVICE void store() const {
    if constexpr (kSize == 2) {
#pragma unroll
      for (int n = 0; n < kDeep * kWide; ++n) {
        store_shared<uint16_t>(stage + offset(n / kWide, n % kWide), held[n / kWide][n % kWide]);
      }
    }
  }
};

}  // namespace torchragged::conv
