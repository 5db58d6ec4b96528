// The two matrix products under every convolution but the depthwise ones. Their left operand is
// a table of pointers, so they know nothing of images, borders or strides.
#pragma once

#include "cpu/conv/pass.h"

namespace torchragged::conv {

// The right operand is cut into panels a few vectors wide, each stored row after row.
constexpr int kPanelVectors = kVectorRegisters == 32 ? 4 : 2;
constexpr int kMaxPanelVectors = kVectorRegisters == 32 ? 4 : 3;
template <class A>
constexpr int64_t kPanelWidth = int64_t{kPanelVectors} * kLanes<A>;

// As many sums as stay in registers. NEON also holds a whole column of the left operand in them.
constexpr int kTileSums = kVectorRegisters == 16 ? 12 : kVectorBytes == 16 ? 18 : 24;
// Each row needs a general register too.
constexpr int tile_height(int vectors) { return std::min(8, kTileSums / vectors); }
// A multiple of every tile's height. Tables of row pointers are padded to it.
constexpr int64_t kRowUnit = 24;

// Calls body(first column, width, columns used) for each panel. The last one is widened rather
// than leave a lone vector, which would run slower.
template <class A, class Body>
TR_HD void for_each_panel(int64_t columns, const Body& body) {
  for (int64_t column = 0, width = 0; column < columns; column += width) {
    const int64_t rest = round_up(columns - column, kLanes<A>);
    width = rest <= int64_t{kMaxPanelVectors} * kLanes<A> ? rest : kPanelWidth<A>;
    body(column, width, std::min(width, columns - column));
  }
}

// output[row] = bias + the sum over segments s and k < depth of rows[s][row][k] * panel[s][k].
template <class A>
struct RowProduct {
  const A* const* rows;  // [segments][pitch]
  int64_t count, segments, pitch, depth;
  int64_t missing;     // By so much the last segment is shorter.
  int64_t row_offset;  // Added to every pointer of `rows`.
  const A *panel, *bias;
  int64_t width, used;  // Only the first `used` columns are stored.
  A* const* outputs;
  int64_t output_offset;
  // What is not in the cache, and so is fetched while the sums are computed.
  bool cold_outputs;
  int64_t to_residual;  // From a cold output to memory that is read after it, in bytes. May be 0.
  const A* next_panel;  // Of the same size as this one. May be null.
  bool pairs;           // The rows and the panel hold pairs of bfloat16: see pairs.h.
};

// Memory that is needed soon, and is fetched `step` bytes further with each step of a product.
class Stream {
 public:
  Stream() = default;
  Stream(const void* start, int64_t step)
      : next_(reinterpret_cast<uintptr_t>(start)), step_(step) {}

  // Into the second-level cache.
  static TR_HD void fetch(uintptr_t address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it runs past the buffer, as a pointer may not.
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }

  TR_HD void advance() {
    fetch(next_);
    next_ += step_;
  }

 private:
  uintptr_t next_ = 0;
  int64_t step_ = 0;
};

struct Prefetch {
  Stream rows, panel;
};

// output[k] += the sum over rows of rows[row][k] * panel[row], for k < depth.
template <class A>
struct ColumnProduct {
  const A* const* rows;
  int64_t count, depth, row_offset;
  const A* panel;
  int64_t width;
  A* output;
  int64_t output_pitch;
  Prefetch* prefetch;  // May be null.
  bool pairs;
};

template <class A>
void multiply(const RowProduct<A>& product);
// The same for so few columns that vectors run along the depth, which must be a multiple of their
// length. The panel is stored column after column.
constexpr int kMaxDotColumns = 4;
template <class A>
void multiply_dots(const RowProduct<A>& product);
template <class A>
void multiply(const ColumnProduct<A>& product);

}  // namespace torchragged::conv
