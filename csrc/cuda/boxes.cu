#include "common/boxes.h"
#include "cuda/teams.cuh"

namespace torchragged {
namespace {

template <class A>
struct LoadedBox {
  A fields[Boxes::kFields];

  TR_DEVICE LoadedBox(const Boxes& boxes, int64_t number) {
#pragma unroll
    for (int field = 0; field < Boxes::kFields; ++field) {
      fields[field] =
          load_global(static_cast<const A*>(boxes.fields) + number * Boxes::kFields + field);
    }
  }
};

// A team takes a bin.
template <class A>
__global__ void __launch_bounds__(kRowThreads, 1) pool_boxes_kernel(PoolBoxes p, Teams teams) {
  const Boxes& boxes = p.boxes;
  const int32_t bin = teams.item(), line = bin / boxes.bins[1];
  if (bin >= teams.items) return;
  const int64_t channels = boxes.channels;
  A* output = static_cast<A*>(p.output) + bin * channels;
  const LoadedBox<A> box(boxes, line / boxes.bins[0]);
  const int32_t index = boxes.image_of(box.fields);
  if (index < 0) {
    for (int32_t channel = teams.lane(); channel < channels; channel += teams.size()) {
      store_global(output + channel, static_cast<A>(NAN));
    }
    return;
  }
  const Image image = boxes.source.images[index];
  const BoxAxis<A> rows(boxes, box.fields, image, 0), columns(boxes, box.fields, image, 1);
#pragma unroll 1
  for (int32_t first = teams.lane(); first < channels; first += kTeamChannels * teams.size()) {
    A sums[kTeamChannels] = {};
    rows.sources(line % boxes.bins[0], [&](int32_t y, A y_weight) {
      A parts[kTeamChannels] = {};
      columns.sources(bin - line * boxes.bins[1], [&](int32_t x, A x_weight) {
        const int64_t start = (image.offset + y * image.width + x) * channels;
#pragma unroll
        for (int part = 0; part < kTeamChannels; ++part) {
          const int32_t channel = first + part * teams.size();
          if (channel >= channels) break;
          parts[part] += x_weight * load_widened<A>(p.input, boxes.dtype, start + channel);
        }
      });
#pragma unroll
      for (int part = 0; part < kTeamChannels; ++part) sums[part] += y_weight * parts[part];
    });
#pragma unroll
    for (int part = 0; part < kTeamChannels; ++part) {
      const int32_t channel = first + part * teams.size();
      if (channel < channels) store_global(output + channel, sums[part]);
    }
  }
}

constexpr int kBoxLanes = 32, kBoxChannels = 8;

// Adds what one box gives to a pixel, for this lane's channels from `first` on.
template <class A>
TR_DEVICE void add_box(const SpreadBoxes& p, int64_t number, const Image& image, int32_t y,
                       int32_t x, int32_t first, A (&sums)[kBoxChannels]) {
  const Boxes& boxes = p.boxes;
  const LoadedBox<A> box(boxes, number);
  const BoxAxis<A> rows(boxes, box.fields, image, 0), columns(boxes, box.fields, image, 1);
#pragma unroll 1
  for (int32_t i = 0; i < boxes.bins[0]; ++i) {
    const A y_weight = rows.may_reach(i, i + 1, y) ? rows.weight(i, y) : 0;
#pragma unroll 1
    for (int32_t j = 0; y_weight != 0 && j < boxes.bins[1]; ++j) {
      const A weight = columns.may_reach(j, j + 1, x) ? y_weight * columns.weight(j, x) : 0;
      if (weight == 0) continue;
      const int64_t bin = (number * boxes.bins[0] + i) * boxes.bins[1] + j;
      const A* grad = static_cast<const A*>(p.grad) + bin * boxes.channels;
#pragma unroll
      for (int part = 0; part < kBoxChannels; ++part) {
        const int32_t channel = first + part * kBoxLanes;
        if (channel < boxes.channels) sums[part] += weight * load_global(grad + channel);
      }
    }
  }
}

// A warp takes a pixel. Each lane tests another box of the pixel's image, and then all lanes add
// the boxes that reach the pixel.
template <class A>
__global__ void __launch_bounds__(kRowThreads, 1) spread_boxes_kernel(SpreadBoxes p, Teams warps) {
  const Boxes& boxes = p.boxes;
  const int32_t row = warps.item(), lane = warps.lane();
  if (row >= warps.items) return;
  const int32_t index = boxes.source.find(row);
  const Image image = boxes.source.images[index];
  const int32_t y = (row - image.offset) / image.width, x = row - image.offset - y * image.width;
  const auto first_box_of = [&](int32_t wanted) {
    return first_not_before(boxes.count, [&](int32_t at) {
      const int64_t number = load_global(p.order + at);
      return load_global(static_cast<const A*>(boxes.fields) + number * Boxes::kFields) <
             static_cast<A>(wanted);
    });
  };
  const int32_t begin = first_box_of(index), end = first_box_of(index + 1);
#pragma unroll 1
  for (int32_t tile = 0; tile < boxes.channels; tile += kBoxChannels * kBoxLanes) {
    A sums[kBoxChannels] = {};
#pragma unroll 1
    for (int32_t start = begin; start < end; start += kBoxLanes) {
      uint32_t reaching = 0;
      if (start + lane < end) {
        const LoadedBox<A> box(boxes, load_global(p.order + start + lane));
        const bool reaches =
            boxes.image_of(box.fields) == index &&
            BoxAxis<A>(boxes, box.fields, image, 0).may_reach(0, boxes.bins[0], y) &&
            BoxAxis<A>(boxes, box.fields, image, 1).may_reach(0, boxes.bins[1], x);
        reaching = uint32_t{reaches} << lane;
      }
      for (int mask = kBoxLanes / 2; mask > 0; mask /= 2) reaching |= shuffle_xor(reaching, mask);
#pragma unroll 1
      for (int32_t at = start; reaching != 0; ++at, reaching >>= 1) {
        if (reaching & 1) add_box(p, load_global(p.order + at), image, y, x, tile + lane, sums);
      }
    }
    A* output = static_cast<A*>(p.output) + int64_t{row} * boxes.channels;
#pragma unroll
    for (int part = 0; part < kBoxChannels; ++part) {
      const int32_t channel = tile + lane + part * kBoxLanes;
      if (channel < boxes.channels) store_global(output + channel, sums[part]);
    }
  }
}

}  // namespace

TR_KERNEL(PoolBoxes) {
  const Teams teams(p.boxes.count * p.boxes.bins[0] * p.boxes.bins[1], p.boxes.channels);
  dispatch_wide(p.boxes.dtype, [&]<class A>(A) {
    launch<pool_boxes_kernel<A>>(context, teams.shape(), p, teams);
  });
}

TR_KERNEL(SpreadBoxes) {
  const Teams warps(p.boxes.source.pixels, kBoxLanes * kTeamChannels);
  dispatch_wide(p.boxes.dtype, [&]<class A>(A) {
    launch<spread_boxes_kernel<A>>(context, warps.shape(), p, warps);
  });
}

}  // namespace torchragged
