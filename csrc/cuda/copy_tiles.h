// Cuts the boxes of a strided copy into tiles, one for each block.
//
// Everything here counts units: the most elements, up to 16 bytes, that all accesses can take.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <vector>

#include "common/copy.h"
#include "cuda/card.h"

namespace torchragged {

constexpr int kCopyThreads = 256, kLoopsInTile = 4;

TR_HD constexpr int units_per_thread(int64_t unit_bytes) { return unit_bytes >= 8 ? 4 : 8; }

// Where a tile's units lie, when they are numbered through its loops. Each loop adds its
// weight times the number's quotient by the loops inside it. The sums wrap around to 32-bit
// offsets.
struct TileWalk {
  uint32_t reciprocals[kLoopsInTile];  // 2^32 over each divisor. The first, of 1, is not used.
  uint32_t near[kLoopsInTile];         // Weights in the buffer that is read or written,
  uint32_t far[kLoopsInTile];          // and in the place at the other end of the move.
};

// A loop that steps from tile to tile. Its last tile moves back to end with the loop, so that every
// tile is whole; the units that two tiles share are written twice, with one value.
struct TileStep {
  int64_t from, to, last_start;
  uint32_t tiles, length;
};

struct TiledBox {
  int64_t from, to, first_step;
  uint32_t first_tile, steps, units;
  uint32_t staged;  // The tile passes through shared memory. Otherwise `read` alone moves it.
  TileWalk read, write;
};

inline int64_t widest_unit(const StridedCopy& p) {
  int64_t counts = 0;  // Has every bit that one of the counts has.
  for (int64_t box = 0; box < p.count; ++box) {
    const auto loops = p.loops_of(box);
    if (loops.empty() || !loops[0].is_run()) return p.element_bytes;
    counts |= p.boxes[box].from | p.boxes[box].to | loops[0].extent;
    for (const CopyLoop& loop : loops.subspan(1)) counts |= loop.from | loop.to;
  }
  const uint64_t bytes = static_cast<uint64_t>(counts) * p.element_bytes | 16 |
                         reinterpret_cast<uintptr_t>(p.source) |
                         reinterpret_cast<uintptr_t>(p.result);
  return std::max<int64_t>(static_cast<int64_t>(bytes & -bytes), p.element_bytes);
}

// The tile of one box.
class CopyTile {
 public:
  CopyTile(std::span<const CopyLoop> loops, int64_t elements_in_unit, int64_t unit_bytes)
      : unit_bytes_(unit_bytes), capacity_(int64_t{kCopyThreads} * units_per_thread(unit_bytes)) {
    for (const CopyLoop& loop : loops) {
      const CopyLoop wide =
          loop.is_run() ? CopyLoop{.extent = loop.extent / elements_in_unit, .from = 1, .to = 1}
                        : CopyLoop{.extent = loop.extent,
                                   .from = loop.from / elements_in_unit,
                                   .to = loop.to / elements_in_unit};
      if (wide.extent > 1) loops_[count_++] = wide;
    }
    std::fill_n(lengths_, count_, 1);
    std::iota(by_result_, by_result_ + count_, 0);
    std::iota(by_source_, by_source_ + count_, 0);
    std::ranges::sort(by_source_, by_source_ + count_, {},
                      [&](int loop) { return std::abs(loops_[loop].from); });
    // Two sectors in a row make good use of memory, wherever the next two lie.
    const bool long_runs =
        count_ > 0 && by_source_[0] == 0 && loops_[0].extent * unit_bytes >= 2 * kSector;
    if (!long_runs) {
      grow(by_result_, kWarpSize);
      grow(by_source_, kWarpSize);
    }
    grow(by_result_, capacity_);
    balance();
    staged_ = !long_runs && turning_loop(by_result_, by_source_) >= 0;
  }

  // Adds the box's steps and fills in all but its bases and first tile. Returns its tile count.
  int64_t describe(TiledBox& box, std::vector<TileStep>& steps, int64_t& shared_units) const {
    int64_t from[kMaxCopyLoops], to[kMaxCopyLoops], shared[kMaxCopyLoops], tiles = 1;
    box.first_step = std::ssize(steps);
    for (int index = 0; index < count_; ++index) {
      const CopyLoop& loop = loops_[index];
      from[index] = loop.from;
      to[index] = loop.to;
      if (lengths_[index] == loop.extent) continue;
      const int64_t along = ceil_div(loop.extent, lengths_[index]);
      tiles *= along;
      steps.push_back({.from = loop.from,
                       .to = loop.to,
                       .last_start = loop.extent - lengths_[index],
                       .tiles = static_cast<uint32_t>(along),
                       .length = static_cast<uint32_t>(lengths_[index])});
    }
    box.steps = std::ssize(steps) - box.first_step;
    box.units = units();
    box.staged = staged_;
    if (staged_) {
      shared_units = std::max(shared_units, lay_out(shared));
      box.read = walk(by_source_, from, shared);
      box.write = walk(by_result_, to, shared);
    } else {
      box.read = walk(by_result_, from, to);
    }
    return tiles;
  }

 private:
  static constexpr int64_t kSector = 32;  // In bytes.

  int64_t units() const {
    return std::accumulate(lengths_, lengths_ + count_, int64_t{1}, std::multiplies<>());
  }

  // The fewest steps that make whole sectors in the buffer where the loop stays nearer. Longer
  // strides waste little at a tile's edge.
  int64_t steps_to_sector(const CopyLoop& loop) const {
    const int64_t bytes = std::min(std::abs(loop.from), loop.to) * unit_bytes_;
    return bytes >= 8 * kSector ? 1 : kSector / std::gcd(bytes, kSector);
  }

  // Lengthens the tile along one buffer until it holds `goal` units in that order, if it can.
  void grow(const int* order, int64_t goal) {
    constexpr int64_t kFarthest = INT32_MAX / kLoopsInTile;  // Keeps offsets within 32 bits.
    int64_t reached = 1;
    for (int rank = 0; rank < count_ && reached < goal; ++rank) {
      const CopyLoop& loop = loops_[order[rank]];
      int64_t& length = lengths_[order[rank]];
      const auto used = std::count_if(lengths_, lengths_ + count_, [](int64_t n) { return n > 1; });
      if (length == 1 && used == kLoopsInTile) return;
      const int64_t multiple = steps_to_sector(loop);
      const int64_t wanted = ceil_div(goal, reached * multiple) * multiple;
      const int64_t within_reach = 1 + kFarthest / std::max(std::abs(loop.from), loop.to);
      const int64_t fitting = capacity_ / (units() / length);
      length = std::max(length, std::min({loop.extent, wanted, within_reach, fitting}));
      if (length < loop.extent) return;
      reached *= length;
    }
  }

  // Evens out the tiles along each loop, so that the last overlaps little. Cuts stay on sectors.
  void balance() {
    for (int index = 0; index < count_; ++index) {
      const CopyLoop& loop = loops_[index];
      int64_t& length = lengths_[index];
      if (length == loop.extent) continue;
      const int64_t multiple = steps_to_sector(loop) <= length ? steps_to_sector(loop) : 1;
      const int64_t tiles = ceil_div(loop.extent, length / multiple * multiple);
      length = ceil_div(loop.extent, tiles * multiple) * multiple;
    }
  }

  // The tile's first loop in `other` that is out of step with `order`, or -1.
  int turning_loop(const int* order, const int* other) const {
    for (int rank = 0; rank < count_; ++rank) {
      if (lengths_[other[rank]] == 1) continue;
      while (lengths_[*order] == 1) ++order;
      if (*order++ != other[rank]) return other[rank];
    }
    return -1;
  }

  // Shared memory follows the buffer whose own first loop is longer. Gaps spread what a warp takes
  // in the other's order over the banks. Returns the units that it takes: under three tiles' worth.
  int64_t lay_out(int64_t* strides) const {
    const bool as_result = lengths_[turning_loop(by_source_, by_result_)] >=
                           lengths_[turning_loop(by_result_, by_source_)];
    const int* order = as_result ? by_result_ : by_source_;
    const int* other = as_result ? by_source_ : by_result_;
    const int64_t banks = 128 / std::max<int64_t>(unit_bytes_, 4);
    int64_t in_warp[kMaxCopyLoops], lanes = 1;
    for (const int loop : std::span(other, count_)) {
      in_warp[loop] = std::min(lengths_[loop], ceil_div(banks, lanes));
      lanes *= in_warp[loop];
    }
    int64_t stride = 1, banks_taken = 1;
    for (const int loop : std::span(order, count_)) {
      if (in_warp[loop] > 1 && stride >= banks) stride += (banks_taken - stride) & (banks - 1);
      banks_taken *= in_warp[loop];
      strides[loop] = stride;
      stride *= lengths_[loop];
    }
    return stride;
  }

  TileWalk walk(const int* order, const int64_t* near, const int64_t* far) const {
    TileWalk result{};
    int64_t divisor = 1, near_inside = 0, far_inside = 0;
    for (int rank = 0, slot = 0; rank < count_; ++rank) {
      const int loop = order[rank];
      if (lengths_[loop] == 1) continue;
      result.reciprocals[slot] = ceil_div(int64_t{1} << 32, divisor);
      result.near[slot] = near[loop] - near_inside;
      result.far[slot++] = far[loop] - far_inside;
      divisor *= lengths_[loop];
      near_inside = near[loop] * lengths_[loop];
      far_inside = far[loop] * lengths_[loop];
    }
    return result;
  }

  int64_t unit_bytes_, capacity_;
  int count_ = 0;
  bool staged_;
  CopyLoop loops_[kMaxCopyLoops];
  int64_t lengths_[kMaxCopyLoops];  // The tile's, along each loop.
  int by_result_[kMaxCopyLoops], by_source_[kMaxCopyLoops];
};

}  // namespace torchragged
