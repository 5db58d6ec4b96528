// The gradient of max pooling, added where each index points. A thread owns a span of the result,
// and passes over the indices that point elsewhere. So it adds in the order that gathering does.
#include "cpu/simd.h"
#include "cpu/strips.h"

namespace torchragged {
namespace {

using TapLister = Lister<AxisTaps<float>>;

// The pooled rows whose windows may hold the pixels [first, last) of an image.
Band rows_reaching(const Mapping& mapping, const TapLister& lister, int32_t image, int32_t first,
                   int32_t last) {
  const Image &pooled = mapping.source.images[image], &whole = mapping.target.images[image];
  if (last - first == whole.pixels) return {0, pooled.height};
  Band reach{pooled.height, 0};
  AxisTaps<float> rows;
  const int32_t bottom = ceil_div(last, whole.width);
  for (int32_t top = first / whole.width; top < bottom; top += kBandRows) {
    const Band band{top, std::min(top + kBandRows, bottom)};
    lister.fill(image, 0, pooled.height, whole.height, band, rows);
    for (const Tap<float>* y = rows.begin(top); y != rows.end(band.end - 1); ++y) {
      reach = {std::min(reach.begin, y->index), std::max(reach.end, y->index + 1)};
    }
  }
  return reach;
}

// `sums` starts at the span's first pixel. It is cleared just ahead of the additions, which then
// find it in the cache.
void scatter(const float* grads, const int32_t* indices, int64_t count, int64_t channels,
             uint32_t first, uint32_t length, float* sums) {
  const auto ahead = static_cast<uint32_t>(ceil_div<int64_t>(4096, channels));
  uint32_t cleared = 0;
  const auto clear_to = [&](uint32_t end) {
    std::fill(sums + cleared * channels, sums + end * channels, 0.f);
    cleared = end;
  };
  for (int64_t start = 0; start < count; start += channels) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      const uint32_t row = indices[start + channel] - first;
      if (row >= cleared) [[unlikely]] {
        if (row >= length) continue;
        clear_to(std::min(row + ahead, length));
      }
      sums[row * channels + channel] += grads[start + channel];
    }
  }
  clear_to(length);
}

}  // namespace

// Gathering visits every tap of every window, a vector at a time. Judged by the middle
// of the first image.
bool scattering_is_quicker(const Mapping& mapping, const TapLister& lister) {
  constexpr int64_t kVectorsPerAddition = 2;
  const Image &pooled = mapping.source.images[0], &whole = mapping.target.images[0];
  if (mapping.channels <= 4) return true;
  const auto mean_taps = [&](int dimension, int32_t in, int32_t out) {
    const Band band{std::max(out / 2 - 32, 0), std::min(out / 2 + 32, out)};
    AxisTaps<float> list;
    lister.fill(0, dimension, in, out, band, list);
    return std::max(static_cast<double>(list.starts[band.end]) / (band.end - band.begin), 1.0);
  };
  const double taps = mean_taps(0, pooled.height, whole.height) *
                      mean_taps(1, pooled.width, whole.width) * whole.pixels / pooled.pixels;
  return taps * ceil_div(mapping.channels, kLanes<float>) >=
         static_cast<double>(kVectorsPerAddition * mapping.channels);
}

void scatter_listed(Context& context, const Mapping& mapping, const TapLister& lister,
                    const int32_t* indices) {
  const int64_t channels = mapping.channels;
  context.parallel_for(mapping.target.pixels, row_grain(channels), [&](int64_t begin, int64_t end) {
    for_each_span(mapping.target, begin, end, [&](int32_t image, int32_t first, int32_t last) {
      const Image &pooled = mapping.source.images[image], &whole = mapping.target.images[image];
      const Band rows = rows_reaching(mapping, lister, image, first, last);
      const int64_t start = (pooled.offset + int64_t{rows.begin} * pooled.width) * channels;
      const int64_t count = int64_t{rows.end - rows.begin} * pooled.width * channels;
      scatter(static_cast<const float*>(mapping.input) + start, indices + start, count, channels,
              first, last - first,
              static_cast<float*>(mapping.output) + (whole.offset + first) * channels);
    });
  });
}

}  // namespace torchragged
