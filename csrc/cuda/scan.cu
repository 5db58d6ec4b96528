// A warp scans a chunk of rows over a strip of channels, and ignores where segments end. A first
// pass finds each chunk's last state, a scan of those gives what each inherits, and a second pass
// writes. The order of the joins is fixed, so results repeat exactly. In exact mode, chunks end
// where segments do.
#include <algorithm>
#include <vector>

#include "common/scan.h"
#include "cuda/device.cuh"

namespace torchragged {
namespace {

constexpr int kScanThreads = 128, kStepsInChunk = 64, kStepsAhead = 4;

struct ScanChunks {
  const int64_t* starts;  // As in Scan, but on the device and in the scan's direction.
  int64_t segments, rows, pitch;
  int32_t channels;
  int32_t width, depth;  // The channels and the rows that a warp takes in one step.
  uint32_t strips, warps;
  const int64_t* bounds;  // Each chunk's first row, then `rows`. Null if chunks are equally long.
};

// The segment of rows that only rise.
struct SegmentCursor {
  int64_t index = -1, start = 0, end = 0;

  TR_DEVICE void seek(const ScanChunks& chunks, int64_t row) {
    if (row < end) return;
    // No segment is empty, which bounds the search.
    int64_t high = min(index + 1 + row - end, chunks.segments - 1);
    for (++index; index < high;) {
      const int64_t middle = (index + high + 1) / 2;
      if (chunks.starts[middle] <= row) {
        index = middle;
      } else {
        high = middle - 1;
      }
    }
    start = chunks.starts[index];
    end = chunks.starts[index + 1];
  }
};

template <class State>
TR_DEVICE State shuffle_state(State state, int lane) {
  if constexpr (std::is_arithmetic_v<State>) {
    return shuffle(state, lane);
  } else {
    return {.value = shuffle(state.value, lane), .index = shuffle(state.index, lane)};
  }
}

// The scan of another rule's states.
template <class Rule>
struct OfStates : Rule {
  using State = typename Rule::State;
  using Input = State;
  using Output = State;

  TR_HD static State lift(State state, int64_t /*index*/) { return state; }
  TR_HD static State emit(State state) { return state; }
};

// Without an `output` it writes `states`, a row for each chunk. With one it reads them, scanned.
// Left to choose the blocks on a multiprocessor itself, ptxas spills for sm_120.
template <class Rule>
__global__ void __launch_bounds__(kScanThreads, 4)
    scan_kernel(ScanChunks chunks, const typename Rule::Input* input, typename Rule::Output* output,
                typename Rule::State* states) {
  const uint32_t warp = blockIdx.x * (kScanThreads / kWarpSize) + threadIdx.x / kWarpSize;
  if (warp >= chunks.warps) return;
  const int lane = threadIdx.x % kWarpSize, width = chunks.width, depth = chunks.depth;
  const int slot = lane / width, column = lane % width;
  const int64_t chunk = warp / chunks.strips, channel = warp % chunks.strips * width + column;
  const bool active = slot < depth && channel < chunks.channels;
  const int64_t first = chunks.bounds ? chunks.bounds[chunk] : chunk * kStepsInChunk * depth;
  const int64_t end = chunks.bounds ? chunks.bounds[chunk + 1]
                                    : min(first + int64_t{kStepsInChunk} * depth, chunks.rows);

  auto carried = Rule::identity();
  if (output && states && chunk > 0 && active) {
    carried = load_global(states + (chunk - 1) * chunks.channels + channel);
  }
  SegmentCursor segment;
  for (int64_t top = first; top < end; top += int64_t{kStepsAhead} * depth) {
    typename Rule::Input values[kStepsAhead] = {};
#pragma unroll
    for (int step = 0; step < kStepsAhead; ++step) {
      const int64_t row = top + (step * depth + slot);
      if (active && row < end) values[step] = load_global(input + row * chunks.pitch + channel);
    }
    // Not unrolled, which keeps the build short. The values move up, so as to stay in registers.
#pragma unroll 1
    for (int step = 0; step < kStepsAhead; ++step) {
      const int64_t row = top + (step * depth + slot);
      const bool present = active && row < end;
      if (present) segment.seek(chunks, row);
      const int64_t index = present ? row - segment.start : 0;
      auto state = Rule::lift(values[0], index);
#pragma unroll
      for (int next = 1; next < kStepsAhead; ++next) values[next - 1] = values[next];
#pragma unroll 1
      for (int back = 1; back < depth; back *= 2) {
        const auto earlier = shuffle_state(state, max(lane - back * width, 0));
        if (back <= slot && back <= index) state = Rule::join(earlier, state);
      }
      if (index > slot) state = Rule::join(carried, state);
      if (output && present) store_global(output + row * chunks.pitch + channel, Rule::emit(state));
      carried = depth > 1 ? shuffle_state(state, (depth - 1) * width + column) : state;
    }
  }
  if (!output && active && slot == 0) {
    store_global(states + chunk * chunks.channels + channel, carried);
  }
}

// Chunks that count from each segment's start, so that no other segment changes how it is rounded.
std::vector<int64_t> bounds_within(const std::vector<int64_t>& starts, int64_t chunk_rows) {
  std::vector<int64_t> bounds;
  for (size_t index = 0; index + 1 < starts.size(); ++index) {
    for (int64_t row = starts[index]; row < starts[index + 1]; row += chunk_rows) {
      bounds.push_back(row);
    }
  }
  bounds.push_back(starts.back());
  return bounds;
}

// The next row lies `pitch` elements on.
template <class Rule>
void scan_rows(Context& context, const std::vector<int64_t>& starts, int32_t channels,
               int64_t pitch, const typename Rule::Input* input, typename Rule::Output* output) {
  using State = typename Rule::State;
  const int32_t width = std::min(channels, kWarpSize), depth = kWarpSize / width;
  const int64_t chunk_rows = int64_t{kStepsInChunk} * depth, strips = ceil_div(channels, width);
  const bool exact = context.option("exact") != 0;
  const auto bounds = exact ? bounds_within(starts, chunk_rows) : std::vector<int64_t>{};
  const int64_t count = exact ? std::ssize(bounds) - 1 : ceil_div(starts.back(), chunk_rows);
  check(count * strips <= kMaxGridX, "torchragged: too many elements for a scan on CUDA");
  ScanChunks chunks{.starts = context.upload(starts.data(), std::ssize(starts)),
                    .segments = std::ssize(starts) - 1,
                    .rows = starts.back(),
                    .pitch = pitch,
                    .channels = channels,
                    .width = width,
                    .depth = depth,
                    .strips = static_cast<uint32_t>(strips),
                    .warps = 0,
                    .bounds = exact ? context.upload(bounds.data(), std::ssize(bounds)) : nullptr};
  const auto pass = [&](int64_t chunk_count, typename Rule::Output* target, State* states) {
    chunks.warps = chunk_count * strips;
    const int64_t blocks = ceil_div<int64_t>(chunks.warps, kScanThreads / kWarpSize);
    launch<scan_kernel<Rule>>(context, {.grid = {.x = blocks}, .threads = kScanThreads}, chunks,
                              input, target, states);
  };
  State* inherited = nullptr;
  if (count > (exact ? chunks.segments : 1)) {
    const int64_t givers = count - 1;  // Nothing inherits from the last chunk.
    State* last_states = context.scratch<State>(givers * channels);
    inherited = context.scratch<State>(givers * channels);
    pass(givers, nullptr, last_states);
    // A chunk in which a segment starts owes its last state nothing from earlier ones.
    std::vector<int64_t> chunk_starts{0};
    for (const int64_t start : starts) {
      const int64_t chunk =
          exact ? std::lower_bound(bounds.begin(), bounds.end(), start) - bounds.begin()
                : start / chunk_rows;
      if (chunk >= givers) break;
      if (chunk > chunk_starts.back()) chunk_starts.push_back(chunk);
    }
    chunk_starts.push_back(givers);
    scan_rows<OfStates<typename Rule::Wide>>(context, chunk_starts, channels, channels, last_states,
                                             inherited);
  }
  pass(count, output, inherited);
}

}  // namespace

TR_KERNEL(Scan) {
  std::vector<int64_t> starts(p.segments + 1);
  for (int64_t index = 0; index <= p.segments; ++index) {
    starts[index] = p.reversed ? p.rows - p.starts[p.segments - index] : p.starts[index];
  }
  const int64_t first = p.reversed ? (p.rows - 1) * p.channels : 0;
  dispatch_rule<float>(p, [&]<class Rule>(Rule) {
    scan_rows<Rule>(context, starts, p.channels, p.reversed ? -p.channels : p.channels,
                    static_cast<const typename Rule::Input*>(p.input) + first,
                    static_cast<typename Rule::Output*>(p.output) + first);
  });
}

}  // namespace torchragged
