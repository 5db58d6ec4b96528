#include "cpu/spans.h"
#include "cpu/taps.h"
// The kernels come after the loops that they run on.
#include "common/resample_kernels.h"

namespace torchragged {
namespace {

// Moves one coarse pixel. With a constant factor the loop becomes vector shuffles; 0 is any other.
template <class T, int kFactor, bool kToFine>
TR_HD void shuffle_pixel(const T* __restrict input, T* __restrict output, int64_t channels,
                         int64_t any_factor, int64_t fine_pitch) {
  const int64_t factor = kFactor ? kFactor : any_factor;
#pragma GCC ivdep
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t i = 0; i < factor; ++i) {
      for (int64_t j = 0; j < factor; ++j) {
        const int64_t coarse = (channel * factor + i) * factor + j;
        const int64_t fine = i * fine_pitch + j * channels + channel;
        output[kToFine ? fine : coarse] = input[kToFine ? coarse : fine];
      }
    }
  }
}

template <class T, int kFactor, bool kToFine>
void shuffle(Context& context, const PixelShuffle& p) {
  const int64_t channels = p.fine_channels, coarse_channels = channels * p.factor * p.factor;
  const T* input = static_cast<const T*>(p.input);
  T* output = static_cast<T*>(p.output);
  context.parallel_for(
      p.coarse.pixels, row_grain(coarse_channels), [&](int64_t begin, int64_t end) {
        for_each_span(p.coarse, begin, end, [&](int32_t index, int32_t first, int32_t last) {
          const Image image = p.coarse.images[index];
          const int64_t pitch = p.fine.images[index].width * channels;
          for (int32_t row = first; row < last; ++row) {
            const int64_t coarse = (image.offset + row) * coarse_channels;
            const int64_t fine = p.square(image, row) * channels;
            shuffle_pixel<T, kFactor, kToFine>(input + (kToFine ? coarse : fine),
                                               output + (kToFine ? fine : coarse), channels,
                                               p.factor, pitch);
          }
        });
      });
}

}  // namespace

TR_KERNEL(PixelShuffle) {
  dispatch_size(p.element_size, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2 || sizeof(T) == 4) {
      if (p.factor == 2) {
        return p.to_fine ? shuffle<T, 2, true>(context, p) : shuffle<T, 2, false>(context, p);
      }
    }
    p.to_fine ? shuffle<T, 0, true>(context, p) : shuffle<T, 0, false>(context, p);
  });
}

}  // namespace torchragged
