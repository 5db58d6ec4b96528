// Passes that treat each channel of each image as one column of numbers.
//
// Reductions and norms are formulas on single elements, written once. Each back end defines the
// three loops declared here, which run them. A formula has
//   Wide      float or double, the type that it computes in;
//   kOther    what it reads beside x;
//   kTables   how many constants it reads per image and channel.
#pragma once

#include "common/geometry.h"
#include "common/scalar.h"

namespace torchragged {

constexpr int kMaxTables = 5;

enum class Other { kNone, kLikeX, kWide };

// The order within a row of 4-byte values that only kernels read. Beside 16-bit pixels, a GPU
// thread takes eight of them in two accesses. If every thread's first four stand in the first half
// of the row, each access of a warp fills its sectors.
struct ChannelOrder {
  int32_t half = 0;  // Half of the channel count, or 0 for the channels' own order.

  TR_HD int32_t place(uint32_t channel) const {
    return half ? channel / 4 % 2 * half + channel / 8 * 4 + channel % 4 : channel;
  }
  TR_HD int32_t shift(int32_t channel) const { return place(channel) - channel; }
  // From a thread's first four values to its other four.
  TR_HD int32_t gap() const { return half ? half : 4; }
};

// Buffers are contiguous, and aligned to one element only.
struct Columns {
  Geometry geometry;
  int32_t channels;
  Dtype dtype;
  const void *x, *other;  // [pixels, channels]
  bool other_has_one_channel;
  const void* tables[kMaxTables];  // Wide, [images, channels]. Null stands for `absent_constant`.
  ChannelOrder table_order;

  TR_HD int64_t cell(int32_t image, int32_t channel) const {
    return int64_t{image} * channels + channel;
  }
  TR_HD int64_t table_cell(int32_t image, int32_t channel) const {
    return cell(image, table_order.place(channel));
  }
  int64_t cells() const { return cell(geometry.count, 0); }
};

// The first table holds factors and the others hold terms.
TR_HD constexpr int absent_constant(int table) { return table == 0 ? 1 : 0; }

template <class A>
struct Element {
  A x, other;
  A constants[kMaxTables];
};

// What a reduction knows about a part of a column.
template <class A>
struct Pair {
  A first, second;
};

using Total = Pair<double>;

// Where an element stands in the run of elements that one accumulator takes.
template <class A>
struct Step {
  A row;    // Counted from the start of its chunk.
  A share;  // 1 for the run's first element, 1/2 for the second, and so on.
};

// The base of reducers. A short run of a column goes through `add` in Wide; `total` turns the
// result into doubles, which `merge` in an order that depends on the image's size alone.
template <class A>
struct Summing {
  using Wide = A;
  static constexpr Other kOther = Other::kNone;
  static constexpr int kTables = 0;
  static constexpr bool kCentered = false;  // Whether x comes less the first of its column.
  static constexpr double kInitial = 0;     // Of `first`; `second` starts at 0.

  TR_HD static Total total(Pair<A> run, int32_t /*count*/, int32_t /*chunk_start*/) {
    return {run.first, run.second};
  }
  TR_HD static Total merge(Total a, Total b) { return {a.first + b.first, a.second + b.second}; }
};

// Ends with reducer.finish(columns, image, channel, total) for every column.
template <class Reducer>
void reduce_columns(Context& context, const Columns& columns, const Reducer& reducer);

// output = formula(element), of x's type and shape.
template <class Formula>
void map_columns(Context& context, const Columns& columns, const Formula& formula, void* output);

// Calls task(image, item) for `items` items of each of `images` images.
template <class Task>
void for_each_item(Context& context, int32_t images, int32_t items, const Task& task);

// Calls body(A{}) for the type A in which `dtype` accumulates.
template <class Body>
void dispatch_wide(Dtype dtype, const Body& body) {
  dtype == Dtype::kFloat64 ? body(double{}) : body(float{});
}

// Access with a run-time type, for buffers as small as one value per image and channel.
TR_HD double load_any(const void* data, Dtype dtype, int64_t index) {
  switch (dtype) {
    case Dtype::kFloat32:
      return static_cast<const float*>(data)[index];
    case Dtype::kFloat16:
      return static_cast<float>(static_cast<const Half*>(data)[index]);
    case Dtype::kBFloat16:
      return static_cast<float>(static_cast<const BFloat16*>(data)[index]);
    default:
      return static_cast<const double*>(data)[index];
  }
}

TR_HD void store_any(void* data, Dtype dtype, int64_t index, double value) {
  if (dtype == Dtype::kFloat32) {
    static_cast<float*>(data)[index] = static_cast<float>(value);
  } else if (dtype == Dtype::kFloat16) {
    static_cast<Half*>(data)[index] = Half(static_cast<float>(value));
  } else if (dtype == Dtype::kBFloat16) {
    static_cast<BFloat16*>(data)[index] = BFloat16(static_cast<float>(value));
  } else {
    static_cast<double*>(data)[index] = value;
  }
}

// Welford's update, on x less the first of its column so that a large mean costs no precision.
template <class A>
struct Welford : Summing<A> {
  static constexpr bool kCentered = true;

  TR_HD void add(Pair<A>& run, const Element<A>& element, Step<A> step) const {
    const A distance = element.x - run.first;
    run.first += distance * step.share;
    run.second += distance * (element.x - run.first);
  }

  // Sums of powers merge by addition. They are taken about a sample, so at most a factor of the
  // pixel count cancels in the end, out of a double's 16 digits.
  TR_HD static Total total(Pair<A> run, int32_t count, int32_t /*chunk_start*/) {
    const double sum = static_cast<double>(run.first) * count;
    return {sum, run.second + sum * run.first};
  }

  // The mean and the biased variance.
  TR_HD static Total moments(const Columns& columns, int32_t image, int32_t channel, Total total) {
    const Image& where = columns.geometry.images[image];
    const int64_t first = int64_t{where.offset} * columns.channels + channel;
    const double share = 1.0 / where.pixels, mean = total.first * share;
    const double variance = total.second * share - mean * mean;
    return {load_any(columns.x, columns.dtype, first) + mean, variance < 0 ? 0 : variance};
  }
};

}  // namespace torchragged
