#include "cpu/conv/canvas.h"

#include <array>

#include "cpu/activations.h"

namespace torchragged::conv {
namespace {

constexpr int kWidth = kLanes<float>;
constexpr int64_t kMostLineBytes = int64_t{4} << 20;

int64_t canvas_pitch(const Axis& x, const Image& from, const Image& to) {
  return std::max((to.width - 1) * x.stride + x.taps, from.width - x.start);
}

// Each input vector is loaded once for all the outputs and taps of a line that meet it.
template <int kKernel, int kStride, int kPixels>
TR_HD void convolve_tile(const float* input, int64_t pitch, const float* weights, Floats bias,
                         float* output) {
  Floats sums[kPixels];
  TR_UNROLL for (int i = 0; i < kPixels; ++i) sums[i] = bias;
  _Pragma("GCC unroll 1") for (int y = 0; y < kKernel;
                               ++y, input += pitch, weights += kKernel * kCell) {
    Floats taps[kKernel];
    TR_UNROLL for (int x = 0; x < kKernel; ++x) taps[x] = load(weights + x * kCell);
    TR_UNROLL for (int column = 0; column < (kPixels - 1) * kStride + kKernel; ++column) {
      const Floats value = load(input + column * kCell);
      TR_UNROLL for (int x = 0; x < kKernel; ++x) {
        const int i = (column - x) / kStride;
        if (column >= x && (column - x) % kStride == 0 && i < kPixels) sums[i] += value * taps[x];
      }
    }
  }
  TR_UNROLL for (int i = 0; i < kPixels; ++i) store(output + i * kCell, sums[i]);
}

template <int kKernel, int kStride, int kPixels = 8>
TR_HD void convolve_line(const float* input, int64_t pitch, const float* weights, const float* bias,
                         int64_t channels, int64_t count, float* output) {
  for (; count >= kPixels; count -= kPixels) {
    for (int64_t c = 0; c < channels; c += kWidth) {
      convolve_tile<kKernel, kStride, kPixels>(input + c, pitch, weights + c, load(bias + c),
                                               output + c);
    }
    input += kCell * kPixels * kStride;
    output += kCell * kPixels;
  }
  if constexpr (kPixels > 1) {
    convolve_line<kKernel, kStride, kPixels / 2>(input, pitch, weights, bias, channels, count,
                                                 output);
  }
}

template <int kKernel, int kStride>
void convolve_pieces(const Canvas& canvas, const float* weights, const float* bias,
                     int64_t channels, float* output) {
  for (const Piece& piece : canvas.pieces()) {
    const int64_t pitch = piece.pitch * kCell;
    const float* input = canvas.cell(piece.first_cell);
    for (int64_t y = 0; y < piece.lines;
         ++y, input += kStride * pitch, output += piece.width * kCell) {
      convolve_line<kKernel, kStride>(input, pitch, weights, bias, channels, piece.width, output);
    }
  }
}

template <Activation kActivation>
void activate_runs(float* cells, std::span<const Run> runs) {
  for (const Run& run : runs) {
    activate_vectors<kActivation>(cells + run.first_cell * kCell, nullptr, run.count * kCell);
  }
}

}  // namespace

void activate_cells(float* cells, std::span<const Run> runs, Activation activation) {
  static constexpr auto kLoops = []<int... kCodes>(std::integer_sequence<int, kCodes...>) {
    return std::array{activate_runs<static_cast<Activation>(kCodes)>...};
  }(std::make_integer_sequence<int, static_cast<int>(Activation::kCount)>{});
  if (activation != Activation::kNone) kLoops[static_cast<int>(activation)](cells, runs);
}

bool Canvas::fits(const Pass& pass) {
  if (pass.dtype != Dtype::kFloat32 || pass.inputs > 1 || pass.outputs > 1 || pass.pooled)
    return false;
  const auto& [z, y, x] = pass.phases[0];
  const auto plain = [&](const Axis& axis) {
    return axis.taps == x.taps && axis.stride == x.stride && axis.dilation == 1 && axis.step == 1 &&
           axis.start <= 0 && axis.start > -axis.taps;
  };
  if (z.taps > 1 || z.start != 0 || z.stride > 1 || z.step > 1 || !plain(y) || !plain(x) ||
      x.stride > 2 || (x.taps != 3 && x.taps != 5 && x.taps != 7)) {
    return false;
  }
  for (int32_t index = 0; index < pass.to.count; ++index) {
    const Image &from = pass.from.host[index], &to = pass.to.host[index];
    const bool flat = from.pixels == from.height * from.width && to.pixels == to.height * to.width;
    // Or the rest of an image's input would not fit the room that its last band has.
    const bool reads_all = (to.height - 1) * y.stride + y.start + y.taps + y.stride > from.height;
    const int64_t line_bytes =
        canvas_pitch(x, from, to) * round_up(pass.groups, kCell) * sizeof(float);
    if (!flat || !reads_all || line_bytes > kMostLineBytes) return false;
  }
  return true;
}

Canvas::Limits::Limits(const Pass& pass, int64_t wanted_cells, int64_t wanted_outputs) {
  const Axis& x = pass.phases[0].x;
  int64_t pitch = 0, width = 0;
  for (int32_t index = 0; index < pass.to.count; ++index) {
    pitch = std::max(pitch, canvas_pitch(x, pass.from.host[index], pass.to.host[index]));
    width = std::max<int64_t>(width, pass.to.host[index].width);
  }
  halo = (x.taps - x.stride) * pitch;
  cells = halo + std::max(wanted_cells, (2 * x.stride - 1) * pitch);
  outputs = std::max(wanted_outputs, width);
}

Canvas::Canvas(const Pass& pass, const Limits& limits, Arena& arena)
    : pass_(pass),
      limits_(limits),
      cells_(arena.take<float>(limits.cells * kCell)),
      pieces_(arena.take<Piece>(limits.outputs)),
      runs_(arena.take<Run>(limits.cells / pass.phases[0].x.taps + 1)) {}

int64_t Canvas::lay_out(int64_t begin, int64_t end, bool continued) {
  const auto& [z, y, x] = pass_.phases[0];
  const int64_t shared = y.taps - y.stride, first_output = begin;
  pieces_end_ = pieces_;
  runs_end_ = runs_;
  used_ = inputs_ = restored_ = saved_ = 0;
  for (int32_t index = pass_.to.find(begin); begin < end && saved_ == 0; ++index) {
    const Image &from = pass_.from.host[index], &to = pass_.to.host[index];
    const int64_t line = (begin - to.offset) / to.width, pitch = canvas_pitch(x, from, to);
    // A stride may leave the last input line unread. It keeps the inputs in one range.
    const int64_t room = (limits_.cells - used_) / pitch - shared - (y.stride - 1);
    const int64_t lines = std::min({to.height - line, (end - begin) / to.width, room / y.stride,
                                    (limits_.outputs - (begin - first_output)) / to.width});
    if (lines < 1) break;
    *pieces_end_++ = {index, lines, to.width, used_, pitch};
    int64_t top = line * y.stride + y.start, bottom = top + lines * y.stride + shared;
    if (continued && line > 0) {
      used_ = restored_ = shared * pitch;
      top += shared;
    }
    if (line + lines == to.height) {
      bottom = std::max<int64_t>(bottom, from.height);
    } else {
      saved_ = shared * pitch;
    }
    if (begin == first_output) {
      first_input_ = from.offset + std::clamp<int64_t>(top, 0, from.height) * from.width;
    }
    add_lines(from, top, bottom - top, pitch);
    begin += lines * to.width;
  }
  return begin;
}

// Zeroes the padding, which then serves every panel.
void Canvas::add_lines(const Image& image, int64_t top, int64_t count, int64_t pitch) {
  const auto clear = [&](int64_t first, int64_t last) {
    for (; first < last; ++first) {
      store(cell(first), Floats{});
      store(cell(first) + kWidth, Floats{});
    }
  };
  for (int64_t line = top; line < top + count; ++line, used_ += pitch) {
    if (line < 0 || line >= image.height) {
      clear(used_, used_ + pitch);
      continue;
    }
    const int64_t first = used_ - pass_.phases[0].x.start;
    clear(used_, first);
    clear(first + image.width, used_ + pitch);
    *runs_end_++ = {first, image.width};
    inputs_ += image.width;
  }
}

void Canvas::copy_from(const float* source, int64_t pitch, int64_t channels) const {
  for (const Run& run : runs()) {
    float* target = cell(run.first_cell);
    for (int64_t i = 0; i < run.count; ++i, source += pitch, target += kCell) {
      prefetch(source, inputs_ * pitch * int64_t{sizeof(float)});  // For the next band.
      copy_cell(source, channels, target);
    }
  }
}

void Canvas::activate(Activation activation) const { activate_cells(cells_, runs(), activation); }

void Canvas::convolve(const float* weights, const float* bias, int64_t channels,
                      float* outputs) const {
  static constexpr std::array kLoops{convolve_pieces<3, 1>, convolve_pieces<3, 2>,
                                     convolve_pieces<5, 1>, convolve_pieces<5, 2>,
                                     convolve_pieces<7, 1>, convolve_pieces<7, 2>};
  const Axis& x = pass_.phases[0].x;
  kLoops[x.taps - 3 + x.stride - 1](*this, weights, bias, channels, outputs);
}

}  // namespace torchragged::conv
