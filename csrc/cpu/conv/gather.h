// Turns a run of output pixels into the table of input pointers that the matrix products read.
#pragma once

#include "cpu/conv/gemm.h"
#include "cpu/conv/jobs.h"

namespace torchragged::conv {

// A segment is a stretch of input that one pointer stands for: a tap's channels, or, when pixels
// have few channels, a whole row of taps.
inline bool joins_taps(const Pass& pass) {
  const Axis& x = pass.phases[0].x;
  return pass.groups == 1 && pass.inputs <= 16 && x.dilation == 1 && x.taps > 1;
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
        pointwise_(pass.is_pointwise() && !pass.only),
        capacity_(round_up(capacity, kRowUnit)) {
    const Phase& widest = pass.phases[0];
    zero_count_ = channels * (joined_ ? widest.x.taps : 1);
    zeros_ = arena.take<A>(zero_count_);
    table_ = arena.take<const A*>(segments(widest) * capacity_);
    pixels_ = arena.take<int32_t>(capacity_);
    const bool copies = joined_ || copies_all_ || pass.gate;
    copies_ = arena.take<A>(copies ? capacity_ * widest.taps() * spaced<A>(channels) : 0);
  }

  void start() { std::fill_n(zeros_, zero_count_, A(0)); }

  int64_t segments(const Phase& phase) const {
    return joined_ ? phase.z.taps * phase.y.taps : phase.taps();
  }
  int64_t taps_per_segment(const Phase& phase) const { return joined_ ? phase.x.taps : 1; }
  const A* const* table() const { return table_; }
  int64_t pitch() const { return capacity_; }
  const int32_t* pixels() const { return pixels_; }

  // Lists the phase's pixels among output rows [begin, end), and returns their number.
  int64_t collect(const Phase& phase, int64_t begin, int64_t end, int64_t channel,
                  int64_t channels) {
    next_copy_ = copies_;
    const int64_t count = pointwise_ && !copies_all_
                              ? point_straight(begin, end, channel, channels)
                              : point_by_line(phase, begin, end, channel, channels);
    for (int64_t segment = 0; segment < segments(phase); ++segment) {
      const A** pointers = table_ + segment * capacity_;
      std::fill(pointers + count, pointers + round_up(count, kRowUnit), zeros_);
    }
    return count;
  }

 private:
  int64_t point_straight(int64_t begin, int64_t end, int64_t channel, int64_t channels) {
    const int64_t count = end - begin, pitch = pass_.in_channels();
    const A* input = static_cast<const A*>(pass_.input) + begin * pitch + channel;
    std::iota(pixels_, pixels_ + count, static_cast<int32_t>(begin));
    if (!pass_.gate) {
      point_evenly(table_, count, input, pitch);
      return count;
    }
    point_evenly(table_, count, copies_, spaced<A>(channels));
    for (int64_t pixel = begin, image = pass_.to.find(begin); pixel < end;
         ++pixel, input += pitch) {
      image += pixel == pass_.to.host[image + 1].offset;
      const A* __restrict gate = static_cast<const A*>(pass_.gate) + image * pitch + channel;
      A* __restrict gated = std::exchange(next_copy_, next_copy_ + spaced<A>(channels));
      int64_t c = 0;
      for (; c + kLanes<A> <= channels; c += kLanes<A>) {
        prefetch(input + c, 2048);
        store(gated + c, load(input + c) * load(gate + c));
      }
      for (; c < channels; ++c) gated[c] = input[c] * gate[c];
    }
    return count;
  }

  int64_t point_by_line(const Phase& phase, int64_t begin, int64_t end, int64_t channel,
                        int64_t channels) {
    int64_t count = 0;
    for_each_line(
        pass_.to, begin, end, [&](int32_t index, int64_t z, int64_t y, int64_t x, int64_t x_end) {
          if (pass_.only && !pass_.only[index]) return;
          int64_t slice = z, line = y, first = x, length = x_end - x;
          if (phase.z.step > 1) {
            if (z % phase.z.step != phase.z.origin) return;
            slice = z / phase.z.step;
          }
          if (phase.y.step > 1 || phase.x.step > 1) {
            if (y % phase.y.step != phase.y.origin) return;
            line = y / phase.y.step;
            first = ceil_div(x - phase.x.origin, phase.x.step);
            length = ceil_div(x_end - phase.x.origin, phase.x.step) - first;
          }
          const Image& image = pass_.to.host[index];
          const int64_t row = image.offset + (z * image.height + y) * image.width + phase.x.origin +
                              first * phase.x.step;
          for (int64_t i = 0; i < length; ++i) pixels_[count + i] = row + i * phase.x.step;
          const Image& source = pass_.from.host[index];
          const int64_t plane = int64_t{source.height} * source.width;
          const int64_t slice_pitch = phase.y.taps * (joined_ ? 1 : phase.x.taps) * capacity_;
          for (int64_t tap_z = 0; tap_z < phase.z.taps; ++tap_z) {
            const int64_t skipped =
                (phase.z.start + slice * phase.z.stride + tap_z * phase.z.dilation);
            const bool inside =
                skipped >= 0 && skipped < source.pixels && skipped * plane < source.pixels;
            const Slice from{source.offset + (inside ? skipped * plane : 0),
                             inside ? source.height : 0, source.width};
            point(phase, from, line, first, length, channel, channels,
                  table_ + tap_z * slice_pitch + count);
          }
          count += length;
        });
    return count;
  }

  // One slice of an input volume, or a whole image. One outside the volume has no rows.
  struct Slice {
    int64_t offset, height, width;
  };

  // One row of an input image, from one of its channels on.
  struct Line {
    int64_t offset, width, channels;
  };

  // Fills in the pointers of `length` outputs of one line, from output `first` on.
  void point(const Phase& phase, const Slice& image, int64_t line, int64_t first, int64_t length,
             int64_t channel, int64_t channels, const A** pointers) {
    const Axis& axis = phase.x;
    const int64_t span = taps_per_segment(phase), start = axis.start + first * axis.stride;
    // Where neighbouring outputs share inputs, these are widened once.
    const int64_t reach = (length - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
    const bool copies_line = is_narrow(pass_.dtype) && reach <= length * axis.taps;
    for (int64_t tap_y = 0; tap_y < phase.y.taps; ++tap_y) {
      const int64_t y = phase.y.start + line * phase.y.stride + tap_y * phase.y.dilation;
      const bool inside = y >= 0 && y < image.height;
      const Line source{(image.offset + y * image.width) * pass_.in_channels() + channel,
                        image.width, channels};
      const A* widened = inside && copies_line ? copy(source, start, reach) : nullptr;
      for (int64_t tap_x = 0; tap_x < axis.taps; tap_x += span, pointers += capacity_) {
        const int64_t shift = tap_x * axis.dilation;
        if (!inside) {
          std::fill_n(pointers, length, zeros_);
        } else if (widened) {
          point_evenly(pointers, length, widened + shift * channels, axis.stride * channels);
        } else {
          point_into_line(pointers, length, source, start + shift, axis.stride, span);
        }
      }
    }
  }

  static void point_evenly(const A** pointers, int64_t count, const A* pointer, int64_t step) {
    for (int64_t i = 0; i < count; ++i, pointer += step) pointers[i] = pointer;
  }

  // For segments of `span` pixels. Those that hang over the line's ends are copied.
  void point_into_line(const A** pointers, int64_t count, const Line& line, int64_t start,
                       int64_t stride, int64_t span) {
    const int64_t pitch = pass_.in_channels(), limit = copies_all_ ? 0 : line.width - span + 1;
    const auto point_aside = [&](int64_t i) {
      const int64_t x = start + i * stride;
      pointers[i] = x <= -span || x >= line.width ? zeros_ : copy(line, x, span);
    };
    int64_t low = 0, high = count;
    while (low < high && start + (high - 1) * stride >= limit) point_aside(--high);
    while (low < high && start + low * stride < 0) point_aside(low++);
    if (low == high) return;
    const A* first =
        static_cast<const A*>(pass_.input) + line.offset + (start + low * stride) * pitch;
    point_evenly(pointers + low, high - low, first, stride * pitch);
  }

  // Pixels x to x + count of a line, with zeros beyond its ends.
  const A* copy(const Line& line, int64_t x, int64_t count) {
    const int64_t channels = line.channels, pitch = pass_.in_channels();
    A* target = std::exchange(next_copy_,
                              next_copy_ + (count == 1 ? spaced<A>(channels) : count * channels));
    const int64_t low = std::clamp<int64_t>(-x, 0, count),
                  high = std::clamp(line.width - x, low, count);
    std::fill(target, target + low * channels, A(0));
    std::fill(target + high * channels, target + count * channels, A(0));
    const int64_t run = channels == pitch ? high - low : 1;
    for (int64_t i = low; i < high; i += run) {
      read_elements(pass_.dtype, pass_.input, line.offset + (x + i) * pitch, run * channels,
                    target + i * channels);
    }
    return target;
  }

  const Pass& pass_;
  bool copies_all_, joined_, pointwise_;
  int64_t capacity_, zero_count_;
  A *zeros_, *copies_, *next_copy_ = nullptr;
  const A** table_;
  int32_t* pixels_;
};

}  // namespace torchragged::conv
