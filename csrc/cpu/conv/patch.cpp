#include "cpu/conv/patch.h"

#include <span>

namespace torchragged::conv::planes {
namespace {

constexpr int64_t kMostOutputs = 4, kMostStride = 4;
constexpr int64_t kMostPlaneBytes = int64_t{1} << 20;

int64_t reach(const Axis& axis, int64_t outputs) {
  return (outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
}

int64_t pitch_for(const Phase& phase) {
  return spaced<float>(ceil_div(reach(phase.x, kMostColumns), phase.x.stride) + kWidth);
}

int64_t plane_for(const Phase& phase) {
  return spaced<float>(reach(phase.y, kMostRows) * pitch_for(phase));
}

int64_t groups_at_once(const Pass& pass) {
  return std::clamp<int64_t>(kWidth / std::min(pass.inputs, pass.outputs), 1, pass.groups);
}

// With a constant count the compiler finds a few shuffles, where a square takes many.
template <int kChannels>
void split_pixels(const float* __restrict pixels, int64_t count, float* __restrict planes,
                  int64_t plane) {
  _Pragma("GCC ivdep") for (int64_t x = 0; x < count; ++x) {
    TR_UNROLL for (int c = 0; c < kChannels; ++c) planes[c * plane + x] = pixels[x * kChannels + c];
  }
}

template <int kChannels>
void join_planes(const float* __restrict planes, int64_t plane, int64_t count,
                 float* __restrict pixels) {
  for (int64_t x = 0; x < count; ++x) {
    TR_UNROLL for (int c = 0; c < kChannels; ++c) pixels[x * kChannels + c] = planes[c * plane + x];
  }
}

constexpr std::array kSplits{split_pixels<1>, split_pixels<2>, split_pixels<3>, split_pixels<4>};
constexpr std::array kJoins{join_planes<1>, join_planes<2>, join_planes<3>, join_planes<4>};

}  // namespace

bool Layout::pays(const Context& context, const Pass& pass, bool weight_grad) {
  const Phase& phase = pass.phases[0];
  const int64_t forced = context.option("conv_planes");
  if (forced < 0 || pass.dtype != Dtype::kFloat32 || pass.pooled || pass.has_gaps ||
      pass.outputs > kMostOutputs || phase.x.stride > kMostStride || phase.y.stride > kMostStride ||
      std::max(reach(phase.y, 1), reach(phase.x, 1)) > kMostColumns) {
    return false;
  }
  const int64_t planes = phase.z.taps * phase.x.stride * groups_at_once(pass) * pass.inputs;
  if (planes > kMostPlaneBytes / int64_t{sizeof(float)} / plane_for(phase)) return false;
  if (forced > 0) return true;
  int64_t lines = 0;
  for (const Image& image : std::span(pass.to.host, pass.to.count))
    lines += image.pixels / image.width;
  const int64_t width =
      pass.is_pointwise() ? pass.to.pixels : pass.to.pixels / lines / phase.x.step;
  if (width < kWidth) return false;
  // Dot products run along inputs that fill vectors, and move nothing.
  if (pass.groups == 1)
    return pass.inputs % kWidth != 0 ||
           (weight_grad && (phase.taps() > 1 || pass.inputs == kWidth));
  // So do depthwise layers of many channels, which gain only from a tall window.
  if (pass.inputs != pass.outputs || pass.groups < kWidth) return true;
  return pass.inputs == 1 && phase.y.taps >= 7 &&
         width >= kWidth * (phase.y.taps == 7 ? int64_t{16} : 2);
}

Layout::Layout(Context& context, const Pass& given)
    : pass(given),
      group_run(groups_at_once(given)),
      pitch(pitch_for(given.phases[0])),
      plane(plane_for(given.phases[0])) {
  const int32_t pixels = pass.to.pixels;
  if (pass.is_pointwise()) {  // Any lines will do, so they are full ones.
    const int32_t rest = pixels % kMostColumns, whole = pixels - rest;
    int32_t count = 0;
    if (whole > 0)
      folded_[count++] = {static_cast<int32_t>(whole / kMostColumns), kMostColumns, 0, whole};
    if (rest > 0) folded_[count++] = {1, rest, whole, rest};
    folded_[count].offset = pixels;
    pass.from = pass.to = {folded_, folded_, count, pixels};
  }
  const double moves = kWidth * (pass.in_channels() + pass.out_channels());
  const double products = static_cast<double>(pass.taps()) * pass.inputs * pass.out_channels();
  threads = useful_threads(context, pixels * (moves + products));
  parts = Split(pixels, threads == 1 ? 1 : 4 * threads);
}

int64_t Layout::line_start(int64_t part) const {
  const int64_t pixel = parts.begin(part);
  if (pixel == pass.to.pixels) return pixel;
  const Image& image = pass.to.host[pass.to.find(pixel)];
  return pixel - (pixel - image.offset) % image.width;
}

int64_t Layout::output_pixel(const Phase& phase, const Patch& patch, int64_t row) const {
  const Image& image = pass.to.host[patch.image];
  const int64_t z = phase.z.origin + patch.z * phase.z.step;
  const int64_t y = phase.y.origin + (patch.y + row) * phase.y.step;
  return image.offset + (z * image.height + y) * image.width + phase.x.origin +
         patch.x * phase.x.step;
}

void Layout::read_input(const Phase& phase, const Patch& patch, int64_t group, int64_t groups,
                        float* planes) const {
  const Image& image = pass.from.host[patch.image];
  const int64_t stride = phase.x.stride, all = pass.in_channels(), count = groups * pass.inputs;
  const int64_t columns = ceil_div(reach(phase.x, patch.columns), stride), depth = image.depth();
  const auto* input = static_cast<const float*>(pass.input);
  for (int64_t tap_z = 0; tap_z < phase.z.taps; ++tap_z) {
    const int64_t z = phase.z.start + patch.z * phase.z.stride + tap_z * phase.z.dilation;
    for (int64_t rest = 0; rest < stride; ++rest, planes += channels() * plane) {
      const int64_t left = phase.x.start + patch.x * stride + rest;
      const int64_t first = std::clamp<int64_t>(ceil_div(-left, stride), 0, columns);
      const int64_t last = std::clamp(ceil_div(image.width - left, stride), first, columns);
      for (int64_t row = 0; row < reach(phase.y, patch.rows); ++row) {
        const int64_t y = phase.y.start + patch.y * phase.y.stride + row;
        const bool inside = z >= 0 && z < depth && y >= 0 && y < image.height && first < last;
        const auto clear = [&](int64_t begin, int64_t end) {
          for (; begin < end; begin += kWidth) {
            for (int64_t c = 0; c < count; ++c)
              store(planes + c * plane + row * pitch + begin, Floats{});
          }
        };
        clear(0, inside ? first : columns);
        if (!inside) continue;
        const int64_t pixel =
            image.offset + (z * image.height + y) * image.width + left + first * stride;
        to_planes(input + pixel * all + group * pass.inputs, stride * all, last - first, count,
                  input + pass.from.pixels * all, planes + row * pitch + first, plane);
        clear(last, columns);
      }
    }
  }
}

void to_planes(const float* pixels, int64_t step, int64_t count, int64_t channels,
               const float* buffer_end, float* planes, int64_t plane) {
  if (step == channels && step <= std::ssize(kSplits))
    return kSplits[step - 1](pixels, count, planes, plane);
  // A square reads whole vectors of whole runs of pixels.
  const int64_t readable = (buffer_end - pixels - round_up(channels, kWidth)) / step;
  const int64_t squares =
      std::clamp(readable / kWidth, int64_t{0}, ceil_div<int64_t>(count, kWidth));
  for (int64_t x = 0; x < squares * kWidth; x += kWidth) {
    for (int64_t c = 0; c < channels; c += kWidth) {
      Floats square[kWidth];
      TR_UNROLL for (int i = 0; i < kWidth; ++i) square[i] = load(pixels + (x + i) * step + c);
      transpose<float>(square);
      TR_UNROLL for (int i = 0; i < kWidth; ++i) {
        if (c + i < channels) store(planes + (c + i) * plane + x, square[i]);
      }
    }
  }
  for (int64_t x = squares * kWidth; x < count; ++x) {
    for (int64_t c = 0; c < channels; ++c) planes[c * plane + x] = pixels[x * step + c];
  }
}

void from_planes(const float* planes, int64_t plane, int64_t count, int64_t channels, float* pixels,
                 int64_t step) {
  if (step == channels && step <= std::ssize(kJoins))
    return kJoins[step - 1](planes, plane, count, pixels);
  // Where the pixels adjoin, what one writes past its channels is overwritten by the next ones.
  const int64_t spilling =
      step == channels && channels < kWidth ? count - ceil_div<int64_t>(kWidth, step) : 0;
  for (int64_t x = 0; x < count; x += kWidth) {
    for (int64_t c = 0; c < channels; c += kWidth) {
      if (x + kWidth <= (c + kWidth <= channels ? count : spilling)) {
        Floats square[kWidth];
        TR_UNROLL for (int i = 0; i < kWidth; ++i) square[i] =
            load(planes + std::min(c + i, channels - 1) * plane + x);
        transpose<float>(square);
        TR_UNROLL for (int i = 0; i < kWidth; ++i) store(pixels + (x + i) * step + c, square[i]);
        continue;
      }
      for (int64_t i = 0; i < std::min<int64_t>(kWidth, count - x); ++i) {
        for (int64_t own = c; own < std::min(c + kWidth, channels); ++own)
          pixels[(x + i) * step + own] = planes[own * plane + x + i];
      }
    }
  }
}

}  // namespace torchragged::conv::planes
