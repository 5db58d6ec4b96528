// What the loops behind taps.h share: the walk over the output's rows.
#pragma once

#include "cpu/spans.h"
#include "cpu/taps.h"

namespace torchragged {

// The pixels [first, last) of row y of an output image.
struct Strip {
  const Image &source, &target;
  int32_t y, first, last;

  int64_t input_row(int32_t source_y) const {
    return source.offset + int64_t{source_y} * source.width;
  }
  int64_t output_row() const { return target.offset + int64_t{y} * target.width; }
};

// The lists of the last few lengths, which many small images share.
template <class List>
class ListCache {
 public:
  template <class Fill>
  const List& get(int32_t in, int32_t out, bool reusable, const Fill& fill) {
    Entry& entry = entries_[reusable ? (in + 2 * out) % kEntries : 0];
    if (!reusable || entry.in != in || entry.out != out) fill(entry.list);
    entry.in = reusable ? in : 0;  // A list that is not may be of one band only.
    entry.out = out;
    return entry.list;
  }

 private:
  static constexpr int kEntries = 31;

  struct Entry {
    int32_t in = 0, out = 0;
    List list;
  } entries_[kEntries];
};

// Rows are listed so many at a time, since a volume's are too many for the cache.
constexpr int32_t kBandRows = 1024;

// Makes a Worker(mapping, arguments...) per thread, and calls run(strip, rows, columns) for its
// strips in order. Worker::Plan extends the list of columns with what `plan(columns)` adds.
template <class Worker, class List, class... Arguments>
void for_each_strip(Context& context, const Mapping& mapping, const Lister<List>& lister,
                    const Arguments&... arguments) {
  using Plan = typename Worker::Plan;
  const int64_t pixels = mapping.target.pixels;
  const int64_t work = ceil_div(pixels + mapping.source.pixels, 2 * pixels) * mapping.channels;
  context.parallel_for(pixels, row_grain(work), [&](int64_t begin, int64_t end) {
    Worker worker(mapping, arguments...);
    ListCache<List> row_lists;
    ListCache<Plan> plans;
    for_each_span(mapping.target, begin, end, [&](int32_t image, int32_t first, int32_t last) {
      const Image &source = mapping.source.images[image], &target = mapping.target.images[image];
      const bool reusable = !lister.depends_on_image && target.height + target.width < 256;
      const Plan& columns = plans.get(source.width, target.width, reusable, [&](Plan& plan) {
        lister.fill(image, 1, source.width, target.width, {0, target.width}, plan);
        worker.plan(plan);
      });
      const int32_t bottom = ceil_div(last, target.width);
      for (int32_t y = first / target.width; y < bottom;) {
        const Band band{y, std::min(y + kBandRows, bottom)}, whole{0, target.height};
        const List& rows = row_lists.get(source.height, target.height, reusable, [&](List& list) {
          lister.fill(image, 0, source.height, target.height, reusable ? whole : band, list);
        });
        for (int32_t row = y * target.width; y < band.end; ++y, row += target.width) {
          const int32_t left = std::max(first - row, 0), right = std::min(last - row, target.width);
          worker.run({source, target, y, left, right}, rows, columns);
        }
      }
    });
  });
}

}  // namespace torchragged
