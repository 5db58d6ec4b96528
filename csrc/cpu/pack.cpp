#include "common/pack.h"

#include "cpu/spans.h"

namespace torchragged {
namespace {

constexpr int64_t kBytesPerThread = 1 << 18;
constexpr int64_t kTileBytes = 1 << 14;  // Stays in L1 while its channels are filled in.

// With the channel count known, the compiler turns this into vector shuffles.
template <int kChannels, class T>
void interleave(const T* __restrict planes, int64_t plane_stride, int64_t pixels,
                T* __restrict packed) {
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    for (int channel = 0; channel < kChannels; ++channel) {
      packed[pixel * kChannels + channel] = planes[channel * plane_stride + pixel];
    }
  }
}

// Copies pixels that lie `column_stride` apart.
template <class T>
void copy_run(const T* source, const LooseImage& image, int64_t channels, int64_t pixels,
              T* packed) {
  const int64_t across = image.column_stride, plane = image.channel_stride;
  if (plane == 1 && across == channels) {
    std::memcpy(packed, source, pixels * channels * sizeof(T));
    return;
  }
  if constexpr (sizeof(T) <= 4) {
    if (across == 1 && channels == 2) return interleave<2>(source, plane, pixels, packed);
    if (across == 1 && channels == 3) return interleave<3>(source, plane, pixels, packed);
    if (across == 1 && channels == 4) return interleave<4>(source, plane, pixels, packed);
  }
  const int64_t tile = std::max<int64_t>(kTileBytes / (channels * sizeof(T)), 16);
  for (int64_t start = 0; start < pixels; start += tile) {
    const int64_t end = std::min(start + tile, pixels);
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int64_t pixel = start; pixel < end; ++pixel) {
        packed[pixel * channels + channel] = source[channel * plane + pixel * across];
      }
    }
  }
}

template <class T>
void pack(Context& context, const PackImages& p) {
  const int64_t channels = p.channels;
  const auto copy_span = [&](int32_t index, int64_t first, int64_t last) {
    const Image& place = p.geometry.images[index];
    const LooseImage& image = p.images[index];
    // A run is a row, a slice or all of the image, as far as its pixels are evenly spaced.
    const int64_t area = int64_t{place.height} * place.width;
    const bool rows_adjoin = image.row_stride == place.width * image.column_stride;
    const bool slices_adjoin = rows_adjoin && image.slice_stride == area * image.column_stride;
    const int64_t slice_run = slices_adjoin ? place.pixels : area;
    const int64_t width = rows_adjoin ? slice_run : place.width, runs = slice_run / width;
    T* packed = static_cast<T*>(p.packed) + place.offset * channels;
    int64_t slice = first / slice_run, row = first % slice_run / width;
    for (int64_t column = first % width; first < last; column = 0) {
      const int64_t pixels = std::min(width - column, last - first);
      const int64_t start =
          slice * image.slice_stride + row * image.row_stride + column * image.column_stride;
      copy_run(static_cast<const T*>(image.data) + start, image, channels, pixels,
               packed + first * channels);
      first += pixels;
      if (++row == runs) {
        row = 0;
        ++slice;
      }
    }
  };
  const int64_t grain = ceil_div(kBytesPerThread, channels * p.element_bytes);
  context.parallel_for(p.geometry.pixels, grain, [&](int64_t begin, int64_t end) {
    for_each_span(p.geometry, begin, end, copy_span);
  });
}

}  // namespace

TR_KERNEL(PackImages) {
  dispatch_size(p.element_bytes, [&]<class T>(T) { pack<T>(context, p); });
}

}  // namespace torchragged
