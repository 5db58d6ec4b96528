// Columns are blended first and rows second, each with 16-bit weights and a rounding to bytes.
//
// A band of rows is transposed for the first pass. So both passes blend whole vectors with one
// weight, whatever the number of channels.
#include "common/resize_bytes.h"

#include <cmath>
#include <numbers>
#include <vector>

#include "cpu/byte_vectors.h"
#include "cpu/spans.h"

namespace torchragged {
namespace {

using bytes::kGroup;
using bytes::kWidth;
using bytes::Words;

// `a` is the constant of Keys' cubic.
double filter(double distance, int32_t radius, double a) {
  const double d = std::fabs(distance);
  if (d >= radius) return 0;
  if (radius == 1) return 1 - d;
  if (radius == 2 && d < 1) return ((a + 2) * d - (a + 3)) * d * d + 1;
  if (radius == 2) return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a;
  const double angle = d * std::numbers::pi;
  return d == 0 ? 1 : std::sin(angle) / angle * (std::sin(angle / 3) / (angle / 3));
}

// The taps along one side, in fixed point with as many bits as its largest weight leaves.
class FixedTaps {
 public:
  struct Run {
    int32_t first, pairs;  // An odd number of taps ends with one more, of weight 0.
    int64_t start;         // In the weights.

    int32_t end() const { return first + 2 * pairs; }
  };

  void list(const ResizeBytes& p, int dimension, int32_t in, int32_t out) {
    if (in == in_ && out == std::ssize(runs_)) return;
    in_ = in;
    runs_.clear();
    exact_.clear();
    largest_ = 0;
    double step = p.steps[dimension] == 0 ? static_cast<double>(in) / out : p.steps[dimension];
    if (p.align_corners) step = out > 1 ? static_cast<double>(in - 1) / (out - 1) : 0;
    most_taps_ = 0;
    for (int32_t o = 0; o < out; ++o) {
      const int64_t start = std::ssize(exact_);
      int32_t first = o;
      if (in == out) {
        exact_.push_back(largest_ = 1);
      } else {
        first = p.antialias ? add_antialiased(p, step, o) : add_plain(p, step, o);
      }
      if (exact_.size() % 2) exact_.push_back(0);
      const auto taps = static_cast<int32_t>(std::ssize(exact_) - start);
      runs_.push_back({first, taps / 2, start});
      most_taps_ = std::max(most_taps_, taps);
    }
    constexpr int kMostBits = 22;  // Leaves a sum of bytes room to overshoot.
    for (bits_ = 0; bits_ < kMostBits && 0.5 + largest_ * (2 << bits_) < 1 << 15;) ++bits_;
    weights_.resize(exact_.size());
    const double one = 1 << bits_;
    std::ranges::transform(exact_, weights_.begin(), [&](double weight) {
      return static_cast<int16_t>(weight * one + (weight < 0 ? -0.5 : 0.5));
    });
  }

  const Run& operator[](int32_t o) const { return runs_[o]; }
  int32_t most_taps() const { return most_taps_; }

  // An output's vector, given where each of its taps' vectors lies.
  template <class Place>
  TR_HD Words blend(const Run& run, const Place& place) const {
    const Words zero = {}, half = zero + (1 << bits_ >> 1);
    Words sums[] = {half, half, half, half};
    const int16_t* weights = weights_.data() + run.start;
    for (int64_t tap = 0; tap < int64_t{2} * run.pairs; tap += 2) {
      int32_t pair = 0;
      std::memcpy(&pair, weights + tap, sizeof(pair));
      const Words both = zero + pair, a = bytes::load(place(tap)), b = bytes::load(place(tap + 1));
      const Words low = bytes::low(a, b), high = bytes::high(a, b);
      sums[0] += bytes::dot(bytes::low(low, zero), both);
      sums[1] += bytes::dot(bytes::high(low, zero), both);
      sums[2] += bytes::dot(bytes::low(high, zero), both);
      sums[3] += bytes::dot(bytes::high(high, zero), both);
    }
    return bytes::narrow({sums[0] >> bits_, sums[1] >> bits_, sums[2] >> bits_, sums[3] >> bits_});
  }

 private:
  // Both add an output's weights and return its first input, which never falls as o rises.
  int32_t add_antialiased(const ResizeBytes& p, double step, int32_t o) {
    const double stretch = std::max(step, 1.0), spacing = 1 / stretch, center = step * (o + 0.5);
    const auto place = [&](double reach, int32_t most) {
      return static_cast<int32_t>(std::clamp<double>(center + reach + 0.5, 0, most));
    };
    const int32_t first = place(-p.radius * stretch, in_ - 1);
    const int32_t end = std::max(place(p.radius * stretch, in_), first + 1);
    const size_t start = exact_.size();
    double total = 0;
    for (int32_t i = first; i < end; ++i) {
      total += exact_.emplace_back(filter((i - center + 0.5) * spacing, p.radius, -0.5));
    }
    for (size_t tap = start; tap < exact_.size() && total != 0; ++tap) {
      largest_ = std::max(largest_, exact_[tap] /= total);
    }
    return first;
  }

  // A tap beyond the image adds its weight to the edge's.
  int32_t add_plain(const ResizeBytes& p, double step, int32_t o) {
    double real = p.align_corners ? step * o : step * (o + 0.5) - 0.5;
    if (p.radius == 1) real = std::max(real, 0.0);
    const double whole = std::min<double>(std::floor(real), in_ - 1);
    const double fraction = std::min(real - whole, 1.0);
    const int32_t unclamped = static_cast<int32_t>(whole) - p.radius + 1;
    for (int32_t tap = 0; tap < 2 * p.radius; ++tap) {
      if (tap == 0 || (unclamped + tap > 0 && unclamped + tap < in_)) exact_.push_back(0);
      exact_.back() += filter(tap + 1 - p.radius - fraction, p.radius, -0.75);
      largest_ = std::max(largest_, exact_.back());
    }
    return std::max(unclamped, 0);
  }

  int32_t in_ = 0, most_taps_ = 0;
  int bits_ = 0;
  double largest_ = 0;
  std::vector<Run> runs_;
  std::vector<double> exact_;
  std::vector<int16_t> weights_;
};

class ByteWorker {
  // Output columns in a tile, whose transposed inputs stay in the cache. They make whole groups.
  static constexpr int32_t kTileColumns = 8 * kGroup;

 public:
  explicit ByteWorker(const ResizeBytes& p) : p_(p), channels_(p.mapping.channels) {}

  // Writes the rows [first, last) of an output image.
  void run(int32_t index, int32_t first, int32_t last) {
    source_ = p_.mapping.source.host[index];
    target_ = p_.mapping.target.host[index];
    rows_.list(p_, 0, source_.height, target_.height);
    columns_.list(p_, 1, source_.width, target_.width);
    const int64_t length = target_.width * channels_;
    pitch_ = (ceil_div(length, kWidth) | 1) * kWidth;  // So that rows fall in all the cache's sets.
    slots_ = static_cast<int32_t>((ceil_div<int64_t>(rows_.most_taps(), kWidth) + 1) * kWidth);
    uint8_t* ring = at_least(ring_, slots_ * pitch_);
    taps_.resize(rows_.most_taps());
    int32_t base = rows_[first].first, made = base;
    for (int32_t y = first; y < last; ++y) {
      const FixedTaps::Run run = rows_[y];
      if (run.first > made) base = made = run.first;
      for (; made < std::min(run.end(), source_.height); made += kWidth) {
        make_band(made, ring + (made - base) % slots_ * pitch_);
      }
      for (int32_t tap = 0, slot = (run.first - base) % slots_; tap < 2 * run.pairs; ++tap) {
        taps_[tap] = ring + slot * pitch_;
        slot = slot + 1 == slots_ ? 0 : slot + 1;
      }
      const int64_t row = target_.offset + int64_t{y} * target_.width;
      blend_rows(run, length, static_cast<uint8_t*>(p_.mapping.output) + row * channels_);
    }
  }

 private:
  struct alignas(kWidth) Block {
    uint8_t values[kWidth];
  };

  static uint8_t* at_least(std::vector<Block>& memory, int64_t size) {
    memory.resize(std::max<size_t>(memory.size(), ceil_div(size, kWidth)));
    return reinterpret_cast<uint8_t*>(memory.data());
  }

  void blend_rows(const FixedTaps::Run run, int64_t length, uint8_t* __restrict output) const {
    const uint8_t* const* taps = taps_.data();
    for (int64_t at = 0; at < length; at += kWidth) {
      // The last vector steps back, to end with the row.
      const int64_t start = std::max<int64_t>(std::min(at, length - kWidth), 0);
      const Words blended = rows_.blend(run, [&](int64_t tap) { return taps[tap] + start; });
      if (length >= kWidth) {
        bytes::store(output + start, blended);
      } else {
        Block spare;
        bytes::store(spare.values, blended);
        std::memcpy(output, spare.values, length);
      }
    }
  }

  // Blends the columns of kWidth rows. Those past the image's end repeat its last.
  void make_band(int32_t first_row, uint8_t* band) {
    const uint8_t* rows[kWidth];
    for (int32_t row = 0; row < kWidth; ++row) {
      const int64_t y = std::min(first_row + row, source_.height - 1);
      rows[row] = input_at(source_.offset + y * source_.width);
    }
    if (source_.width == target_.width) {
      for (int32_t row = 0; row < kWidth; ++row) {
        std::memcpy(band + row * pitch_, rows[row], source_.width * channels_);
      }
      return;
    }
    for (int32_t first = 0; first < target_.width; first += kTileColumns) {
      const int32_t last = std::min(first + kTileColumns, target_.width);
      const int32_t low = columns_[first].first;
      const int32_t high = columns_[last - 1].first + columns_.most_taps();
      uint8_t* inputs = at_least(inputs_, ((high - low) * channels_ + kGroup) * kWidth);
      uint8_t* outputs = at_least(outputs_, ((last - first) * channels_ + kGroup) * kWidth);
      transpose_in(rows, low * channels_, std::min(high, source_.width) * channels_, inputs);
      blend_columns(first, last, inputs, outputs);
      transpose_out(outputs, (last - first) * channels_, band + first * channels_);
    }
  }

  const uint8_t* input_at(int64_t pixel) const {
    return static_cast<const uint8_t*>(p_.mapping.input) + pixel * channels_;
  }

  // Makes a vector of each of the rows' bytes [begin, end).
  void transpose_in(const uint8_t* const (&rows)[kWidth], int64_t begin, int64_t end,
                    uint8_t* __restrict to) const {
    const int64_t readable = input_at(p_.mapping.source.pixels) - rows[kWidth - 1];
    int64_t at = begin;
    for (; at < end && at + kGroup <= readable; at += kGroup, to += kGroup * kWidth) {
      Words square[kGroup];
#pragma GCC unroll 16
      for (int row = 0; row < kGroup; ++row) {
        square[row] = bytes::load_groups(rows[row] + at, rows[row + kWidth - kGroup] + at);
      }
      bytes::transpose(square);
#pragma GCC unroll 16
      for (int column = 0; column < kGroup; ++column) {
        bytes::store(to + column * kWidth, square[column]);
      }
    }
    for (; at < end; ++at) {  // Where the batch ends.
      for (const uint8_t* row : rows) *to++ = row[at];
    }
  }

  void blend_columns(int32_t first, int32_t last, const uint8_t* inputs,
                     uint8_t* __restrict outputs) const {
    const int64_t pixel = channels_ * kWidth;
    const int32_t low = columns_[first].first;
    for (int32_t x = first; x < last; ++x) {
      const FixedTaps::Run run = columns_[x];
      const uint8_t* from = inputs + (run.first - low) * pixel;
      for (const uint8_t* end = from + pixel; from < end; from += kWidth, outputs += kWidth) {
        bytes::store(outputs, columns_.blend(run, [&](int64_t tap) { return from + tap * pixel; }));
      }
    }
  }

  // It writes whole groups, for which the pitch has room.
  void transpose_out(const uint8_t* from, int64_t count, uint8_t* __restrict band) const {
    const int64_t pitch = pitch_;
    for (int64_t at = 0; at < count; at += kGroup) {
      Words square[kGroup];
#pragma GCC unroll 16
      for (int column = 0; column < kGroup; ++column) {
        square[column] = bytes::load(from + (at + column) * kWidth);
      }
      bytes::transpose(square);
#pragma GCC unroll 16
      for (int row = 0; row < kGroup; ++row) {
        bytes::store_groups(band + row * pitch + at, band + (row + kWidth - kGroup) * pitch + at,
                            square[row]);
      }
    }
  }

  const ResizeBytes& p_;
  int64_t channels_, pitch_ = 0;
  int32_t slots_ = 0;
  Image source_{}, target_{};
  FixedTaps rows_, columns_;
  // The latest rows with their columns blended, and a transposed tile before and after that.
  std::vector<Block> ring_, inputs_, outputs_;
  std::vector<const uint8_t*> taps_;
};

}  // namespace

// Threads take equal spans of the input or of the output, whichever is the larger.
TR_KERNEL(ResizeBytes) {
  const Mapping& mapping = p.mapping;
  Geometry spanned =
      mapping.source.pixels > mapping.target.pixels ? mapping.source : mapping.target;
  spanned.images = spanned.host;  // Under the emulator the other table is the card's.
  const int64_t grain = 4 * row_grain(mapping.channels);
  context.parallel_for(spanned.pixels, grain, [&](int64_t begin, int64_t end) {
    ByteWorker worker(p);
    for_each_span(spanned, begin, end, [&](int32_t index, int64_t first, int64_t last) {
      const int64_t height = mapping.target.host[index].height, pixels = spanned.host[index].pixels;
      const auto top = static_cast<int32_t>(first * height / pixels);
      const auto bottom = static_cast<int32_t>(last * height / pixels);
      if (top < bottom) worker.run(index, top, bottom);
    });
  });
}

}  // namespace torchragged
