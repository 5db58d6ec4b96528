#include "common/resample.h"
#include "cuda/taps.cuh"

template <class A>
constexpr bool torchragged::kCostlyMap<torchragged::AntialiasMap<A>> = true;

// The kernels come after the loops that they run on.
#include "common/resample_kernels.h"

namespace torchragged {
namespace {

// The offset of a fine pixel in elements, from its coarse pixel and its place in that one's square.
TR_DEVICE int64_t fine_pixel(const PixelShuffle& p, ImageCursor& cursor, int32_t row,
                             int32_t place) {
  cursor.seek(p.coarse, row);
  const int32_t i = place / p.factor, j = place % p.factor;
  const int64_t square = p.square(cursor.image, row - cursor.image.offset);
  return (square + int64_t{i} * cursor.image.width * p.factor + j) * p.fine_channels;
}

// For any channel count. Threads follow the order of the output, so that stores coalesce.
template <class T>
__global__ void __launch_bounds__(kRowThreads) shuffle_kernel(PixelShuffle p, RowTiles tiles) {
  const RowThread thread(tiles);
  const int32_t area = p.factor * p.factor, index = thread.first_pack;
  const int32_t channel = p.to_fine ? index % p.fine_channels : index / area;
  const int32_t place = p.to_fine ? index / p.fine_channels : index % area;
  ImageCursor cursor;
  for (int32_t row = thread.first_row; row < thread.end_row; row += tiles.slots) {
    const int64_t coarse = int64_t{row} * tiles.packs + int64_t{channel} * area + place;
    const int64_t fine = fine_pixel(p, cursor, row, place) + channel;
    store_global(static_cast<T*>(p.output) + (p.to_fine ? fine : coarse),
                 load_global(static_cast<const T*>(p.input) + (p.to_fine ? coarse : fine)));
  }
}

// A bundle is one pack of channels of all the fine pixels in a square. The coarse buffer is a run
// of whole bundles, and a block turns kBundles of them around in shared memory.
constexpr int kBundles = 64, kBundleThreads = 128, kLargestBundledFactor = 6;

// Where an element lies in shared memory. A gap of one bank after every 32 spreads both the coarse
// side's accesses and, for a factor of 2, the fine side's over all banks.
template <class T>
TR_HD int32_t with_gaps(uint32_t element) {
  constexpr uint32_t kInBank = 4 / sizeof(T);
  return element + element / (32 * kInBank) * kInBank;
}

template <class T>
__global__ void __launch_bounds__(kBundleThreads)
    shuffle_packs_kernel(PixelShuffle p, int64_t bundles) {
  constexpr int kCount = kPackSize<T>;
  const Shared<T> shared;
  const int32_t area = p.factor * p.factor;
  const int64_t first = int64_t{blockIdx.x} * kBundles;
  const auto count = static_cast<int32_t>(min(bundles - first, int64_t{kBundles}));
  // Moves a pack between global memory and every `stride`-th element of shared memory.
  const auto move = [&](bool inward, int64_t element, int32_t start, int32_t stride) {
    if (inward) {
      const auto pack = load_pack<kCount>(static_cast<const T*>(p.input) + element);
#pragma unroll
      for (int index = 0; index < kCount; ++index)
        shared.store(with_gaps<T>(start + index * stride), pack[index]);
    } else {
      store_packs<kCount>(static_cast<T*>(p.output) + element, [&](int index) {
        return shared.load(with_gaps<T>(start + index * stride));
      });
    }
  };
  const auto move_coarse = [&](bool inward) {
    for (int32_t pack = threadIdx.x; pack < count * area; pack += kBundleThreads) {
      move(inward, (first * area + pack) * kCount, pack * kCount, 1);
    }
  };
  const auto move_fine = [&](bool inward) {
    const int32_t bundle = threadIdx.x % kBundles, packs = p.fine_channels / kCount;
    if (bundle >= count) return;
    const auto row = static_cast<int32_t>((first + bundle) / packs);
    const auto channel = static_cast<int32_t>(first + bundle - int64_t{row} * packs) * kCount;
    ImageCursor cursor;
    for (int32_t place = threadIdx.x / kBundles; place < area; place += kBundleThreads / kBundles) {
      move(inward, fine_pixel(p, cursor, row, place) + channel, bundle * area * kCount + place,
           area);
    }
  };
  p.to_fine ? move_coarse(true) : move_fine(true);
  sync_block();
  p.to_fine ? move_fine(false) : move_coarse(false);
}

}  // namespace

TR_KERNEL(PixelShuffle) {
  dispatch_size(p.element_size, [&]<class T>(T) {
    if constexpr (sizeof(T) <= 4) {
      if (p.fine_channels % kPackSize<T> == 0 && p.factor <= kLargestBundledFactor &&
          all_aligned(p.input, p.output)) {
        const int64_t bundles = int64_t{p.coarse.pixels} * (p.fine_channels / kPackSize<T>);
        const int shared_bytes =
            with_gaps<T>(kBundles * p.factor * p.factor * kPackSize<T>) * int{sizeof(T)};
        const LaunchShape shape{
            {ceil_div<int64_t>(bundles, kBundles)}, kBundleThreads, shared_bytes};
        return launch<shuffle_packs_kernel<T>>(context, shape, p, bundles);
      }
    }
    const RowTiles tiles(context, p.coarse.pixels, p.fine_channels * p.factor * p.factor, 1, 8);
    launch<shuffle_kernel<T>>(context, tiles.shape(), p, tiles);
  });
}

}  // namespace torchragged
