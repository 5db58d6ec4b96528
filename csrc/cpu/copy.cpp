#include "common/copy.h"

#include <cstdlib>

#include "cpu/copy_planes.h"

namespace torchragged {
namespace {

constexpr int64_t kBytesPerThread = 1 << 17;
constexpr int64_t kTileBytes = 1 << 14;      // A tile of each buffer stays in L1.
constexpr int64_t kLongestCell = 1 << 11;    // Longer runs go to memcpy,
constexpr int64_t kRunTileBytes = 1 << 17;   // in pieces of this size.
constexpr int64_t kStreamedBytes = 1 << 23;  // A result from this size on would not stay cached.

// A box as tiles of a plane. Outer loops step from tile to tile, and threads share their steps.
class Tiles {
 public:
  // With `streams`, the box starts on a cache line of a large result.
  Tiles(std::span<const CopyLoop> loops, int64_t element_bytes, [[maybe_unused]] bool streams) {
    plane_.cell = element_bytes;
    if (loops.size() > 1 && loops[0].is_run() && loops[0].extent * element_bytes <= kLongestCell) {
      plane_.cell *= loops[0].extent;
      loops = loops.subspan(1);
    }
    const auto in_bytes = [&](size_t index) {
      if (index >= loops.size()) return CopyLoop{.extent = 1, .from = 0, .to = 0};
      const CopyLoop& loop = loops[index];
      return CopyLoop{
          .extent = loop.extent, .from = loop.from * element_bytes, .to = loop.to * element_bytes};
    };
    const size_t second = choose_second(loops);
    const CopyLoop a = plane_.a = in_bytes(0), b = plane_.b = in_bytes(second);
    whole_a_ = a.extent;
    whole_b_ = b.extent;
    copy_ = choose_plane_copy(plane_);
    int64_t tile_bytes = copy_ == copy_runs ? kRunTileBytes : kTileBytes;
#ifdef __AVX2__
    const auto on_lines = [&](const CopyLoop& loop) {
      return loop.to * element_bytes % kCacheLine == 0;
    };
    if (streams && copy_ == copy_wide_cells && plane_.cell % kCacheLine == 0 &&
        std::ranges::all_of(loops, on_lines)) {
      copy_ = stream_cells;
      tile_bytes = kRunTileBytes;
    }
#endif
    cut_plane(tile_bytes);
    add_outer(a, plane_.a.extent, Role::kA);
    add_outer(b, plane_.b.extent, Role::kB);
    for (size_t index = 1; index < loops.size(); ++index) {
      if (index != second) add_outer(in_bytes(index), 1, Role::kOther);
    }
  }

  int64_t count() const { return count_; }

  void copy(const char* source, char* result, int64_t first, int64_t last) const {
    int64_t steps[kMaxCopyLoops];
    int64_t from = 0, to = 0, rest = first;
    Plane tile = plane_;
    const auto clip = [&](int depth) {
      if (outer_[depth].role == Role::kA) {
        tile.a.extent = std::min(plane_.a.extent, whole_a_ - steps[depth] * plane_.a.extent);
      } else if (outer_[depth].role == Role::kB) {
        tile.b.extent = std::min(plane_.b.extent, whole_b_ - steps[depth] * plane_.b.extent);
      }
    };
    for (int depth = 0; depth < depth_; ++depth) {
      const CopyLoop& loop = outer_[depth].loop;
      steps[depth] = rest ? rest % loop.extent : 0;
      if (rest) rest /= loop.extent;
      from += steps[depth] * loop.from;
      to += steps[depth] * loop.to;
      clip(depth);
    }
    for (int64_t index = first; index < last; ++index) {
      copy_(source + from, result + to, tile);
      for (int depth = 0; depth < depth_; ++depth) {
        const CopyLoop& loop = outer_[depth].loop;
        const int64_t move = steps[depth] + 1 < loop.extent ? 1 : -steps[depth];
        steps[depth] += move;
        from += move * loop.from;
        to += move * loop.to;
        clip(depth);
        if (move == 1) break;
      }
    }
  }

 private:
  enum class Role : uint8_t { kA, kB, kOther };

  struct Outer {
    CopyLoop loop;
    Role role;
  };

  // The plane's first loop runs along the result. Its second runs along the source, unless the two
  // would be too short to pay for a call.
  size_t choose_second(std::span<const CopyLoop> loops) const {
    size_t second = 1;
    for (size_t index = 2; index < loops.size(); ++index) {
      if (std::abs(loops[index].from) < std::abs(loops[second].from)) second = index;
    }
    if (loops.size() <= 2 || plane_.cell >= kCacheLine || loops[0].extent >= kShortLoop) {
      return second;
    }
    for (size_t index = 1; index < loops.size() && loops[second].extent < kShortLoop; ++index) {
      if (loops[index].extent > loops[second].extent) second = index;
    }
    return second;
  }

  void cut_plane(int64_t bytes) {
    int64_t &a = plane_.a.extent, &b = plane_.b.extent;
    if (a * b * plane_.cell <= bytes) return;
    const int64_t cells = bytes / plane_.cell;
    // Where `b` runs along the source, a tile is about square, so that it uses whole lines of both.
    int64_t side = 1;
    if (std::abs(plane_.b.from) < std::abs(plane_.a.from)) {
      while (4 * side * side <= cells) side *= 2;
    }
    // Cuts keep whole vectors together.
    const auto cut = [](int64_t extent, int64_t most) {
      return extent <= most ? extent : most > 64 ? most / 64 * 64 : most;
    };
    a = cut(a, cells / std::min(b, side));
    b = cut(b, cells / a);
  }

  // Loops that stay near in either buffer go inside, while their lines are still in the cache.
  void add_outer(const CopyLoop& whole, int64_t step, Role role) {
    if (whole.extent <= step) return;
    const CopyLoop loop{.extent = step == 1 ? whole.extent : ceil_div(whole.extent, step),
                        .from = whole.from * step,
                        .to = whole.to * step};
    const auto distance = [](const CopyLoop& one) { return std::min(std::abs(one.from), one.to); };
    int place = depth_++;
    for (; place > 0 && distance(outer_[place - 1].loop) > distance(loop); --place) {
      outer_[place] = outer_[place - 1];
    }
    outer_[place] = {.loop = loop, .role = role};
    count_ *= loop.extent;
  }

  Plane plane_;  // A whole tile.
  PlaneCopy copy_;
  int64_t whole_a_, whole_b_;
  Outer outer_[kMaxCopyLoops];
  int depth_ = 0;
  int64_t count_ = 1;
};

}  // namespace

TR_KERNEL(StridedCopy) {
  const int64_t bytes = p.element_bytes;
  const bool is_large = p.boxes[p.count].elements_before >= kStreamedBytes / bytes;
  const auto copy_share = [&](int64_t begin, int64_t end) {
    const CopyBox* box =
        std::ranges::upper_bound(p.boxes, p.boxes + p.count, begin, {}, &CopyBox::elements_before);
    for (--box; box->elements_before < end; ++box) {
      char* const result = static_cast<char*>(p.result) + box->to * bytes;
      const bool streams = is_large && reinterpret_cast<uintptr_t>(result) % kCacheLine == 0;
      const Tiles tiles(p.loops_of(box - p.boxes), bytes, streams);
      const int64_t start = box->elements_before, elements = box[1].elements_before - start;
      // Two threads that meet within a box find the same tile there.
      const auto tile_at = [&](int64_t element) {
        const double share = static_cast<double>(element - start) / static_cast<double>(elements);
        return static_cast<int64_t>(std::clamp(share, 0., 1.) * static_cast<double>(tiles.count()));
      };
      tiles.copy(static_cast<const char*>(p.source) + box->from * bytes, result, tile_at(begin),
                 tile_at(end));
    }
#ifdef __AVX2__
    if (is_large) _mm_sfence();
#endif
  };
  context.parallel_for(p.boxes[p.count].elements_before, kBytesPerThread / bytes, copy_share);
}

}  // namespace torchragged
