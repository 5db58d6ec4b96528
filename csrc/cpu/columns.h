// The CPU loops of common/columns.h.
//
// They run over lines of `fold` neighbouring pixels, with the constants repeated to match. So the
// inner loop is flat and fills its vectors whatever the channel count.
#pragma once

#include <memory>
#include <numeric>
#include <vector>

#include "common/activation.h"
#include "common/columns.h"
#include "cpu/spans.h"

namespace torchragged {

constexpr int kLinesAtOnce = 4;     // Lines added between a load and a store of the accumulators.
constexpr int kLinesInChunk = 256;  // The longest run that is added in float32.
constexpr bool kLongRuns = true;
constexpr bool kFewLaunches = false;

inline int32_t full_fold(int32_t channels) {
  if (channels >= 128) return 1;
  const int32_t whole_vectors = 16 / std::gcd(channels, 16);
  return whole_vectors * ceil_div(64, whole_vectors * channels);
}

// One thread's view of the operands.
template <class A>
class Lines {
 public:
  Lines(const Columns& columns, Other other, int tables)
      : columns_(columns),
        other_(other),
        tables_(tables),
        full_fold_(full_fold(columns.channels)),
        pitch_(ceil_div<int64_t>(int64_t{full_fold_} * columns.channels, 16) * 16),
        memory_(new A[kLines * pitch_]) {}

  // Prepares for `rows` rows of an image. Few rows do not repay repeating the constants.
  void start(int32_t image, int32_t rows) {
    for (fold = full_fold_; fold > 1 && rows < 8 * fold;) fold /= 2;
    offset_ = columns_.geometry.images[image].offset;
    for (int table = 0; table < tables_; ++table) {
      if (const A* values = static_cast<const A*>(columns_.tables[table])) {
        constants[table] = repeat(values + columns_.cell(image, 0), table);
      } else {
        std::fill_n(line(table), fold * columns_.channels, A(absent_constant(table)));
        constants[table] = line(table);
      }
    }
  }

  // The image's first pixel, as a line.
  const A* first_pixel() {
    return repeat(
        view_elements(columns_.dtype, columns_.x, element(0), columns_.channels, line(kX)), kCenter,
        /*always_copy=*/true);
  }

  // Points `x` and `other` at up to kLinesAtOnce lines.
  void read(int32_t row, int32_t rows) {
    const int64_t start = element(row), count = int64_t{rows} * columns_.channels;
    const int64_t size = is_narrow(columns_.dtype) ? 2 : sizeof(A);
    if (const int64_t bytes = count * size; bytes <= kPrefetchBytes) {
      prefetch(columns_.x, start * size + kPrefetchBytes, bytes);
      if (other_ == Other::kLikeX) prefetch(columns_.other, start * size + kPrefetchBytes, bytes);
    }
    x = view_elements(columns_.dtype, columns_.x, start, count, line(kX));
    if (other_ == Other::kLikeX) {
      other = view_elements(columns_.dtype, columns_.other, start, count, line(kOther));
    } else if (other_ == Other::kWide && !columns_.other_has_one_channel) {
      other = static_cast<const A*>(columns_.other) + start;
    } else if (other_ == Other::kWide) {
      const A* values = static_cast<const A*>(columns_.other) + offset_ + row;
      for (int64_t index = 0; index < rows; ++index) {
        std::fill_n(line(kOther) + index * columns_.channels, columns_.channels, values[index]);
      }
      other = line(kOther);
    }
  }

  template <class Formula>
  TR_HD Element<A> at(int64_t line_start, int64_t column) const {
    Element<A> result{};
    result.x = x[line_start + column];
    if constexpr (Formula::kOther != Other::kNone) result.other = other[line_start + column];
    for (int table = 0; table < Formula::kTables; ++table) {
      result.constants[table] = constants[table][column];
    }
    return result;
  }

  int64_t element(int32_t row) const { return (offset_ + row) * columns_.channels; }
  A* spare(int index) { return line(kSpare + index); }  // Three lines for the caller.

  int32_t fold = 1;

 private:
  enum : int {
    kCenter = kMaxTables,
    kSpare,
    kX = kSpare + 3,
    kOther = kX + kLinesAtOnce,
    kLines = kOther + kLinesAtOnce
  };

  A* line(int index) { return memory_.get() + index * pitch_; }

  const A* repeat(const A* values, int index, bool always_copy = false) {
    if (fold == 1 && !always_copy) return values;
    for (int64_t copy = 0; copy < fold; ++copy) {
      std::copy_n(values, columns_.channels, line(index) + copy * columns_.channels);
    }
    return line(index);
  }

  const Columns& columns_;
  Other other_;
  int tables_;
  int32_t full_fold_;
  int64_t pitch_, offset_ = 0;
  std::unique_ptr<A[]> memory_;
  const A *x = nullptr, *other = nullptr, *constants[kMaxTables] = {};
};

// One thread's accumulators.
template <class Reducer>
class ChunkReducer {
  using A = typename Reducer::Wide;

 public:
  ChunkReducer(const Columns& columns, const Reducer& reducer)
      : reducer_(reducer),
        channels_(columns.channels),
        lines_(columns, Reducer::kOther, Reducer::kTables) {
    for (int32_t column = 0; column < full_fold(channels_) * channels_; ++column) {
      lines_.spare(2)[column] = static_cast<A>(column / channels_);  // NOLINT: rounds on purpose.
    }
  }

  // Reduces `rows` rows from `start` on to a total per channel.
  void run(int32_t image, int32_t start, int32_t rows, Total* __restrict totals) {
    lines_.start(image, rows);
    if constexpr (Reducer::kCentered) center_ = lines_.first_pixel();
    const int32_t fold = lines_.fold, whole = rows / fold, rest = rows % fold;
    A *first = lines_.spare(0), *second = lines_.spare(1);
    std::fill_n(first, fold * channels_, static_cast<A>(Reducer::kInitial));
    std::fill_n(second, fold * channels_, A(0));
    int32_t line = 0;
    for (; line + kLinesAtOnce <= whole; line += kLinesAtOnce) add<kLinesAtOnce>(start, line, fold);
    for (; line * fold < rows; ++line) add<1>(start, line, line < whole ? fold : rest);
    for (int32_t channel = 0; channel < channels_; ++channel) {
      totals[channel] =
          Reducer::total({first[channel], second[channel]}, whole + (rest > 0), start);
    }
    for (int32_t pixel = 1; pixel < fold; ++pixel) {
      for (int32_t channel = 0; channel < channels_; ++channel) {
        const Pair<A> run{first[pixel * channels_ + channel], second[pixel * channels_ + channel]};
        totals[channel] =
            Reducer::merge(totals[channel], Reducer::total(run, whole + (pixel < rest), start));
      }
    }
  }

 private:
  template <int kCount>
  void add(int32_t start, int32_t line, int32_t pixels) {
    const int32_t row = line * lines_.fold;
    const int64_t width = int64_t{pixels} * channels_;
    lines_.read(start + row, kCount * pixels);
    Step<A> steps[kCount];
    for (int index = 0; index < kCount; ++index) {
      steps[index] = {static_cast<A>(row + index * pixels), 1 / static_cast<A>(line + index + 1)};
    }
    A *first = lines_.spare(0), *second = lines_.spare(1);
    const A* pixel_in_line = lines_.spare(2);
#pragma GCC ivdep
    for (int64_t column = 0; column < width; ++column) {
      Pair<A> run{first[column], second[column]};
#pragma GCC unroll 4
      for (int index = 0; index < kCount; ++index) {
        Element<A> element = lines_.template at<Reducer>(index * width, column);
        if constexpr (Reducer::kCentered) element.x -= center_[column];
        reducer_.add(run, element, {steps[index].row + pixel_in_line[column], steps[index].share});
      }
      first[column] = run.first;
      second[column] = run.second;
    }
  }

  const Reducer& reducer_;
  int32_t channels_;
  Lines<A> lines_;
  const A* center_ = nullptr;
};

template <class Reducer>
void reduce_columns(Context& context, const Columns& columns, const Reducer& reducer) {
  const Geometry& geometry = columns.geometry;
  const int64_t channels = columns.channels;
  const int32_t chunk = kLinesInChunk * full_fold(columns.channels);
  // Only images of several chunks keep partial totals, and they have under two per `chunk` rows.
  const int64_t slots = int64_t{2} * (geometry.pixels / chunk);
  Total* partials = slots > 0 ? context.scratch<Total>(slots * channels) : nullptr;
  const auto slot = [&](const Image& image, int32_t row) {
    return partials + (2 * (image.offset / chunk) + row / chunk) * channels;
  };
  const auto finish = [&](int32_t image, const Total* totals) __attribute__((noinline)) {
    for (int32_t channel = 0; channel < channels; ++channel) {
      reducer.finish(columns, image, channel, totals[channel]);
    }
  };
  context.parallel_for(geometry.pixels, row_grain(channels), [&](int64_t begin, int64_t end) {
    ChunkReducer<Reducer> worker(columns, reducer);
    std::vector<Total> totals(channels);
    for_each_span(geometry, begin, end, [&](int32_t index, int32_t first, int32_t last) {
      const Image& image = geometry.images[index];
      const bool whole = image.pixels <= chunk;
      for (int32_t row = ceil_div(first, chunk) * chunk; row < last; row += chunk) {
        worker.run(index, row, std::min(chunk, image.pixels - row),
                   whole ? totals.data() : slot(image, row));
        if (whole) finish(index, totals.data());
      }
    });
  });
  std::vector<Total> nothing;
  for (int32_t index = 0; index < geometry.count; ++index) {
    const Image& image = geometry.images[index];
    if (image.pixels == 0) {
      nothing.resize(channels, {Reducer::kInitial, 0});
      finish(index, nothing.data());
    }
    if (image.pixels <= chunk) continue;
    Total* totals = slot(image, 0);
    for (int32_t row = chunk; row < image.pixels; row += chunk) {
      std::transform(totals, totals + channels, slot(image, row), totals,
                     [](Total a, Total b) { return Reducer::merge(a, b); });
    }
    finish(index, totals);
  }
}

template <class Formula>
void map_columns(Context& context, const Columns& columns, const Formula& formula, void* output) {
  using A = typename Formula::Wide;
  const Geometry& geometry = columns.geometry;
  const int64_t channels = columns.channels;
  const bool direct = !is_narrow(columns.dtype);
  context.parallel_for(geometry.pixels, row_grain(channels), [&](int64_t begin, int64_t end) {
    Lines<A> lines(columns, Formula::kOther, Formula::kTables);
    for_each_span(geometry, begin, end, [&](int32_t image, int32_t first, int32_t last) {
      // Lines count from the image's start, since a loop's tail may round unlike its vectors.
      const int32_t pixels = geometry.images[image].pixels;
      lines.start(image, pixels);
      for (int32_t row = ceil_div(first, lines.fold) * lines.fold; row < last; row += lines.fold) {
        const int32_t rows = std::min(lines.fold, pixels - row);
        const int64_t start = lines.element(row), width = rows * channels;
        lines.read(row, rows);
        A* results = direct ? static_cast<A*>(output) + start : lines.spare(0);
#pragma GCC ivdep
        for (int64_t column = 0; column < width; ++column) {
          results[column] = formula(lines.template at<Formula>(0, column));
        }
        if (!direct) write_elements(columns.dtype, results, width, output, start);
      }
    });
  });
}

template <class Task>
void for_each_item(Context& context, int32_t images, int32_t items, const Task& task) {
  context.parallel_for(images, row_grain(int64_t{16} * items), [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      for (int32_t item = 0; item < items; ++item) task(image, item);
    }
  });
}

inline ChannelOrder best_order(Dtype /*dtype*/, int32_t /*channels*/) { return {}; }

// Calls body with the activation as a constant, without which a loop does not vectorise. float64
// is for checking, and makes do with kCount.
template <class A, int kCode = 0, class Body>
void dispatch_activation(Activation activation, const Body& body) {
  constexpr auto kFixed = std::is_same_v<A, float> ? Activation{kCode} : Activation::kCount;
  if constexpr (kFixed < Activation{static_cast<int>(Activation::kCount) - 1}) {
    if (activation != kFixed) return dispatch_activation<A, kCode + 1>(activation, body);
  }
  body(std::integral_constant<Activation, kFixed>{});
}

}  // namespace torchragged
