// A box's samples are merged into one weight for each row and column that a bin reads.
#include "common/boxes.h"

#include <limits>

#include "cpu/channel_pieces.h"
#include "cpu/spans.h"
#include "cpu/taps.h"

namespace torchragged {
namespace {

template <class A>
struct BoxTaps {
  AxisTaps<A> rows, columns;

  void list(const Boxes& boxes, const A* box, const Image& image) {
    list_axis(BoxAxis<A>(boxes, box, image, 0), boxes.bins[0], rows);
    list_axis(BoxAxis<A>(boxes, box, image, 1), boxes.bins[1], columns);
  }

  static void list_axis(const BoxAxis<A>& axis, int32_t bins, AxisTaps<A>& list) {
    std::vector<Tap<A>>& taps = list.taps;
    taps.clear();
    list.starts.resize(bins + 1);
    for (int32_t bin = 0; bin < bins; ++bin) {
      axis.sources(bin, [&](int32_t pixel, A weight) {
        // Samples rise, so a pixel that is in the list is one of its last two.
        const int64_t end = std::ssize(taps);
        for (int64_t at = std::max(list.starts[bin], end - 2); at < end; ++at) {
          if (taps[at].index != pixel) continue;
          taps[at].weight += weight;
          return;
        }
        taps.push_back({pixel, weight});
      });
      list.starts[bin + 1] = std::ssize(taps);
    }
  }
};

int64_t elements_in_box(const Boxes& boxes) {
  return int64_t{boxes.bins[0]} * boxes.bins[1] * boxes.channels;
}

template <class P, class T, class A>
__attribute__((noinline)) void pool_bins(const Boxes& boxes, const BoxTaps<A>& taps,
                                         const T* pixels, int64_t pitch, int64_t first,
                                         int64_t last, A* output) {
  const int64_t channels = boxes.channels;
  for (int32_t y = 0; y < boxes.bins[0]; ++y) {
    for (int32_t x = 0; x < boxes.bins[1]; ++x, output += channels) {
      for (int64_t channel = first; channel < last; channel += P::kSize) {
        P sum;
        for (const Tap<A>* row = taps.rows.begin(y); row != taps.rows.end(y); ++row) {
          const T* from = pixels + row->index * pitch + channel;
          P line;
          for (const Tap<A>* tap = taps.columns.begin(x); tap != taps.columns.end(x); ++tap) {
            line.add(from + tap->index * channels, tap->weight);
          }
          sum.add(line, row->weight);
        }
        sum.write(output + channel);
      }
    }
  }
}

template <class T>
void pool(Context& context, const PoolBoxes& p) {
  using A = Accumulator<T>;
  const Boxes& boxes = p.boxes;
  const int64_t channels = boxes.channels, elements = elements_in_box(boxes);
  context.parallel_for(boxes.count, row_grain(elements), [&](int64_t begin, int64_t end) {
    BoxTaps<A> taps;
    for (int64_t number = begin; number < end; ++number) {
      const A* box = static_cast<const A*>(boxes.fields) + number * Boxes::kFields;
      A* output = static_cast<A*>(p.output) + number * elements;
      const int32_t index = boxes.image_of(box);
      if (index < 0) {
        std::fill_n(output, elements, std::numeric_limits<A>::quiet_NaN());
        continue;
      }
      const Image& image = boxes.source.images[index];
      taps.list(boxes, box, image);
      const T* pixels = static_cast<const T*>(p.input) + image.offset * channels;
      for_each_piece<A>(channels, [&]<class P>(P, int64_t first, int64_t last) {
        pool_bins<P>(boxes, taps, pixels, image.width * channels, first, last, output);
      });
    }
  });
}

// Adds to those rows of an image whose first pixel lies in [begin, end).
template <class P, class A>
__attribute__((noinline)) void spread_bins(const Boxes& boxes, const BoxTaps<A>& taps,
                                           const Image& image, int64_t begin, int64_t end,
                                           int64_t first, int64_t last, const A* grad, A* output) {
  const int64_t channels = boxes.channels;
  for (int32_t y = 0; y < boxes.bins[0]; ++y, grad += boxes.bins[1] * channels) {
    for (const Tap<A>* row = taps.rows.begin(y); row != taps.rows.end(y); ++row) {
      const int64_t start = image.offset + int64_t{row->index} * image.width;
      if (start < begin || start >= end) continue;
      for (int32_t x = 0; x < boxes.bins[1]; ++x) {
        for (int64_t channel = first; channel < last; channel += P::kSize) {
          const P piece = P::of(grad + x * channels + channel);
          for (const Tap<A>* tap = taps.columns.begin(x); tap != taps.columns.end(x); ++tap) {
            piece.add_to(output + (start + tap->index) * channels + channel,
                         row->weight * tap->weight);
          }
        }
      }
    }
  }
}

// The first pixel from this one on that starts a row.
int64_t next_row_start(const Geometry& geometry, int64_t pixel) {
  if (pixel == geometry.pixels) return pixel;
  const Image& image = geometry.images[geometry.find(static_cast<int32_t>(pixel))];
  return image.offset + ceil_div<int64_t>(pixel - image.offset, image.width) * image.width;
}

// A thread owns a span of whole rows, and goes through the boxes of the images that it touches.
template <class A>
void spread(Context& context, const SpreadBoxes& p) {
  const Boxes& boxes = p.boxes;
  const Geometry& source = boxes.source;
  const int64_t channels = boxes.channels, elements = elements_in_box(boxes);
  const int64_t work = channels + elements * boxes.count / source.pixels;
  A* output = static_cast<A*>(p.output);
  context.parallel_for(source.pixels, row_grain(work), [&](int64_t low, int64_t high) {
    const int64_t begin = next_row_start(source, low), end = next_row_start(source, high);
    std::fill(output + begin * channels, output + end * channels, A(0));
    BoxTaps<A> taps;
    for (int64_t number = 0; number < boxes.count; ++number) {
      const A* box = static_cast<const A*>(boxes.fields) + number * Boxes::kFields;
      const int32_t index = boxes.image_of(box);
      if (index < 0) continue;
      const Image& image = source.images[index];
      if (image.offset >= end || image.offset + image.pixels <= begin) continue;
      taps.list(boxes, box, image);
      const A* grad = static_cast<const A*>(p.grad) + number * elements;
      for_each_piece<A>(channels, [&]<class P>(P, int64_t first, int64_t last) {
        spread_bins<P>(boxes, taps, image, begin, end, first, last, grad, output);
      });
    }
  });
}

}  // namespace

TR_KERNEL(PoolBoxes) {
  dispatch(p.boxes.dtype, [&]<class T>(T) { pool<T>(context, p); });
}

TR_KERNEL(SpreadBoxes) {
  p.boxes.dtype == Dtype::kFloat64 ? spread<double>(context, p) : spread<float>(context, p);
}

}  // namespace torchragged
