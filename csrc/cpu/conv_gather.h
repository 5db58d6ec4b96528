// Turns a run of output pixels into the table of input pointers that the matrix products read.
#pragma once

#include "cpu/conv_gemm.h"
#include "cpu/conv_jobs.h"

namespace torchragged::conv {

// A segment is a stretch of input that one pointer stands for: a tap's channels, or, when pixels
// have few channels, a whole row of taps.
inline bool joins_taps(const Pass& pass) {
  const Axis& x = pass.phases[0].x;
  return pass.groups == 1 && pass.inputs < 16 && x.dilation == 1 && x.taps > 1;
}

template <class A>
class Gather {
 public:
  // For at most `capacity` pixels and `channels` input channels at a time. `compact` copies all
  // segments next to each other.
  Gather(const Pass& pass, int64_t capacity, int64_t channels, bool compact, Arena& arena)
      : pass_(pass),
        copies_all_(compact || is_narrow(pass.dtype)),
        joined_(joins_taps(pass)),
        capacity_(round_up(capacity, kRowUnit)) {
    const Phase& widest = pass.phases[0];
    zero_count_ = channels * (joined_ ? widest.x.taps : 1);
    zeros_ = arena.take<A>(zero_count_);
    table_ = arena.take<const A*>(segments(widest) * capacity_);
    pixels_ = arena.take<int32_t>(capacity_);
    const bool copies = joined_ || copies_all_;
    copies_ = arena.take<A>(copies ? capacity_ * widest.taps() * spaced<A>(channels) : 0);
  }

  void start() { std::fill_n(zeros_, zero_count_, A(0)); }

  int64_t segments(const Phase& phase) const { return joined_ ? phase.y.taps : phase.taps(); }
  int64_t taps_per_segment(const Phase& phase) const { return joined_ ? phase.x.taps : 1; }
  const A* const* table() const { return table_; }
  int64_t pitch() const { return capacity_; }
  const int32_t* pixels() const { return pixels_; }

  // Lists the phase's pixels among output rows [begin, end), and returns their number.
  int64_t collect(const Phase& phase, int64_t begin, int64_t end, int64_t channel,
                  int64_t channels) {
    int64_t count = 0;
    next_copy_ = copies_;
    for_each_line(pass_.to, begin, end, [&](int32_t index, int64_t y, int64_t x, int64_t x_end) {
      if (pass_.only && !pass_.only[index]) return;
      int64_t line = y, first = x, length = x_end - x;
      if (phase.y.step > 1 || phase.x.step > 1) {
        if (y % phase.y.step != phase.y.origin) return;
        line = y / phase.y.step;
        first = ceil_div(x - phase.x.origin, phase.x.step);
        length = ceil_div(x_end - phase.x.origin, phase.x.step) - first;
      }
      const Image& image = pass_.to.host[index];
      const int64_t row = image.offset + y * image.width + phase.x.origin + first * phase.x.step;
      for (int64_t i = 0; i < length; ++i) pixels_[count + i] = row + i * phase.x.step;
      point(phase, pass_.from.host[index], line, first, length, channel, channels, table_ + count);
      count += length;
    });
    for (int64_t segment = 0; segment < segments(phase); ++segment) {
      const A** pointers = table_ + segment * capacity_;
      std::fill(pointers + count, pointers + round_up(count, kRowUnit), zeros_);
    }
    return count;
  }

 private:
  void point(const Phase& phase, const Image& image, int64_t line, int64_t first, int64_t length,
             int64_t channel, int64_t channels, const A** pointers) {
    const int64_t pitch = pass_.in_channels(), span = taps_per_segment(phase);
    const int64_t width = image.width, stride = phase.x.stride, step = stride * pitch;
    // A segment that starts at an x from 0 to below this lies in the input as it is.
    const int64_t limit = copies_all_ ? 0 : width - span + 1;
    const A* input = static_cast<const A*>(pass_.input);
    for (int64_t tap_y = 0; tap_y < phase.y.taps; ++tap_y) {
      const int64_t y = phase.y.start + line * phase.y.stride + tap_y * phase.y.dilation;
      const int64_t offset = (image.offset + y * width) * pitch + channel;
      for (int64_t tap_x = 0; tap_x < phase.x.taps; tap_x += span, pointers += capacity_) {
        if (y < 0 || y >= image.height) {
          std::fill_n(pointers, length, zeros_);
          continue;
        }
        const int64_t start = phase.x.start + first * stride + tap_x * phase.x.dilation;
        const auto point_aside = [&](int64_t i) {
          const int64_t x = start + i * stride;
          pointers[i] = x <= -span || x >= width ? zeros_ : copy(offset, x, span, width, channels);
        };
        int64_t low = 0, high = length;
        while (low < high && start + low * stride < 0) point_aside(low++);
        while (low < high && start + (high - 1) * stride >= limit) point_aside(--high);
        if (low == high) continue;
        const A* pointer = input + offset + (start + low * stride) * pitch;
        for (int64_t i = low; i < high; ++i, pointer += step) pointers[i] = pointer;
      }
    }
  }

  // A segment that needs widening, or that hangs over the image's edge.
  const A* copy(int64_t offset, int64_t x, int64_t span, int64_t width, int64_t channels) {
    A* segment =
        std::exchange(next_copy_, next_copy_ + (joined_ ? span * channels : spaced<A>(channels)));
    const int64_t low = std::max<int64_t>(x, 0), high = std::min(x + span, width);
    if (high - low < span) std::fill_n(segment, span * channels, A(0));
    read_elements(pass_.dtype, pass_.input, offset + low * pass_.in_channels(),
                  (high - low) * channels, segment + (low - x) * channels);
    return segment;
  }

  const Pass& pass_;
  bool copies_all_, joined_;
  int64_t capacity_, zero_count_;
  A *zeros_, *copies_, *next_copy_ = nullptr;
  const A** table_;
  int32_t* pixels_;
};

}  // namespace torchragged::conv
