#include "cuda/copy_tiles.h"
#include "cuda/device.cuh"

namespace torchragged {
namespace {

struct UnitOffsets {
  int32_t near, far;
};

TR_DEVICE UnitOffsets locate_unit(const TileWalk& walk, uint32_t unit) {
  uint32_t near = unit * walk.near[0], far = unit * walk.far[0];
#pragma unroll
  for (int loop = 1; loop < kLoopsInTile; ++loop) {
    const auto quotient = static_cast<uint32_t>(uint64_t{unit} * walk.reciprocals[loop] >> 32);
    near += quotient * walk.near[loop];
    far += quotient * walk.far[loop];
  }
  return {.near = static_cast<int32_t>(near), .far = static_cast<int32_t>(far)};
}

TR_DEVICE const TiledBox& box_of_tile(const TiledBox* boxes, uint32_t count, uint32_t tile) {
  uint32_t low = 0, high = count - 1;
  while (low < high) {
    const uint32_t middle = (low + high + 1) / 2;
    if (boxes[middle].first_tile <= tile) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return boxes[low];
}

// A narrow unit takes a whole bank of shared memory.
template <class T>
using StagedUnit = std::conditional_t<(sizeof(T) < 4), uint32_t, T>;

template <class T>
__global__ void __launch_bounds__(kCopyThreads)
    strided_copy_kernel(const T* source, T* result, const TiledBox* boxes, uint32_t count,
                        const TileStep* steps) {
  constexpr int kRounds = units_per_thread(sizeof(T));
  const TiledBox& box = box_of_tile(boxes, count, blockIdx.x);
  source += box.from;
  result += box.to;
  uint32_t rest = blockIdx.x - box.first_tile;
#pragma unroll 1
  for (uint32_t index = 0; index < box.steps; ++index) {
    const TileStep step = steps[box.first_step + index];
    const int64_t start = min(int64_t{rest % step.tiles} * step.length, step.last_start);
    rest /= step.tiles;
    source += start * step.from;
    result += start * step.to;
  }

  const Shared<StagedUnit<T>> shared;
  const uint32_t units = box.units;
  const bool staged = box.staged;
  // Calls body(round, offsets) for this thread's units.
  const auto for_each_unit = [&](const TileWalk walk, const auto& body) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const uint32_t unit = round * kCopyThreads + threadIdx.x;
      if (unit < units) body(round, locate_unit(walk, unit));
    }
  };
  // All loads start before the first store waits for one.
  T values[kRounds] = {};
  int32_t places[kRounds] = {};
  const auto for_each_value = [&](const auto& body) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round * kCopyThreads + threadIdx.x < units) body(places[round], values[round]);
    }
  };
  for_each_unit(box.read, [&](int round, UnitOffsets at) {
    values[round] = load_global(source + at.near);
    places[round] = at.far;
  });
  if (!staged) {
    for_each_value([&](int32_t place, T value) { store_global(result + place, value); });
    return;
  }
  for_each_value([&](int32_t place, T value) { shared.store(place, value); });
  sync_block();
  for_each_unit(box.write, [&](int, UnitOffsets at) {
    store_global(result + at.near, static_cast<T>(shared.load(at.far)));
  });
}

}  // namespace

TR_KERNEL(StridedCopy) {
  const int64_t unit_bytes = widest_unit(p), elements_in_unit = unit_bytes / p.element_bytes;
  std::vector<TiledBox> boxes(p.count);
  std::vector<TileStep> steps;
  int64_t tiles = 0, shared_units = 0;
  for (int64_t index = 0; index < p.count; ++index) {
    TiledBox& box = boxes[index];
    box.from = p.boxes[index].from / elements_in_unit;
    box.to = p.boxes[index].to / elements_in_unit;
    box.first_tile = tiles;  // The launch refuses a count that would not fit.
    const CopyTile tile(p.loops_of(index), elements_in_unit, unit_bytes);
    tiles += tile.describe(box, steps, shared_units);
  }
  const TiledBox* device_boxes = context.upload(boxes.data(), p.count);
  const TileStep* device_steps =
      steps.empty() ? nullptr : context.upload(steps.data(), std::ssize(steps));
  dispatch_size(static_cast<int32_t>(unit_bytes), [&]<class T>(T) {
    const LaunchShape shape{.grid = {.x = tiles},
                            .threads = kCopyThreads,
                            .shared_bytes = static_cast<int>(shared_units * sizeof(StagedUnit<T>))};
    launch<strided_copy_kernel<T>>(context, shape, static_cast<const T*>(p.source),
                                   static_cast<T*>(p.result), device_boxes, p.count, device_steps);
  });
}

}  // namespace torchragged
