#include "cpu/conv/winograd.h"

namespace torchragged::conv::winograd {
namespace {

// Along an axis, `dilation` interleaved tiles cover each stretch of 4 * dilation outputs.
int64_t tiles_along(int64_t size, int64_t dilation) {
  const int64_t stretch = kOutputSide * dilation;
  return size / stretch * dilation + std::min(size % stretch, dilation);
}

int32_t first_output(int32_t tile, int32_t dilation) {
  return tile / dilation * kOutputSide * dilation + tile % dilation;
}

}  // namespace

bool Tiling::fits(const Pass& pass) {
  constexpr int64_t kLeastChannels = 16;
  static_assert(kLeastChannels >= kWidth);
  const auto plain = [](const Axis& axis) {
    return axis.taps == kKernelSide && axis.stride == 1 && axis.step == 1;
  };
  return pass.groups == 1 && std::min(pass.inputs, pass.outputs) >= kLeastChannels &&
         plain(pass.phases[0].y) && plain(pass.phases[0].x);
}

Tiling::Tiling(const Pass& pass) : pass_(pass), firsts_(pass.to.count + 1) {
  const Phase& phase = pass.phases[0];
  for (int32_t index = 0; index < pass.to.count; ++index) {
    const Image& image = pass.to.host[index];
    firsts_[index + 1] = firsts_[index] + tiles_along(image.height, phase.y.dilation) *
                                              tiles_along(image.width, phase.x.dilation);
  }
}

bool Tiling::pays(const Context& context) const {
  if (const int64_t forced = context.option("conv_winograd")) return forced > 0;
  // In multiplications for each pair of an input and an output channel.
  constexpr double kTileTransform = 400, kWeightTransform = 300;
  const double per_tile =
      kPositions * 1.15 + kTileTransform / pass_.inputs + kTileTransform / pass_.outputs;
  return count() * per_tile + kWeightTransform < static_cast<double>(kTaps) * pass_.to.pixels;
}

void Tiling::list(int64_t begin, int64_t count, Tile* tiles) const {
  const Phase& phase = pass_.phases[0];
  auto image = static_cast<int32_t>(std::ranges::upper_bound(firsts_, begin) - firsts_.begin() - 1);
  for (int64_t i = 0; i < count; ++image) {
    const int32_t across = tiles_along(pass_.to.host[image].width, phase.x.dilation);
    for (; i < count && begin + i < firsts_[image + 1]; ++i) {
      const int32_t index = begin + i - firsts_[image];
      tiles[i] = {image, first_output(index / across, phase.y.dilation),
                  first_output(index % across, phase.x.dilation)};
    }
  }
}

std::array<int32_t, kOutputs> Tiling::pixels(const Tile& tile) const {
  const Phase& phase = pass_.phases[0];
  const Image& image = pass_.to.host[tile.image];
  std::array<int32_t, kOutputs> rows;
  for (int index = 0; index < kOutputs; ++index) {
    const int64_t y = tile.y + index / kOutputSide * phase.y.dilation;
    const int64_t x = tile.x + index % kOutputSide * phase.x.dilation;
    rows[index] = y < image.height && x < image.width ? image.offset + y * image.width + x : -1;
  }
  return rows;
}

InputTiles::InputTiles(const Pass& pass, int64_t capacity, int64_t channels, Arena& arena)
    : pass_(pass),
      capacity_(round_up(capacity, kRowUnit)),
      row_pitch_(spaced<float>(channels)),
      pitch_(spaced<float>(capacity_ * row_pitch_)),
      matrices_(arena.take<float>(kPositions * pitch_)),
      zeros_(arena.take<float>(row_pitch_)),
      copies_(arena.take<float>(is_narrow(pass.dtype) ? kPositions * row_pitch_ : 0)),
      rows_(arena.take<const float*>(capacity_)) {}

void InputTiles::start() { std::fill_n(zeros_, row_pitch_, 0.f); }

void InputTiles::fill(const Tile* tiles, int64_t count, int64_t channel, int64_t channels) {
  const Phase& phase = pass_.phases[0];
  const int64_t pitch = pitch_;
  for (int64_t row = 0; row < count; ++row) {
    const Tile& tile = tiles[row];
    const Image& image = pass_.from.host[tile.image];
    const float* sources[kPositions];
    for (int i = 0, position = 0; i < kInputSide; ++i) {
      const int64_t y = tile.y + phase.y.start + i * phase.y.dilation;
      for (int j = 0; j < kInputSide; ++j, ++position) {
        const int64_t x = tile.x + phase.x.start + j * phase.x.dilation;
        if (y < 0 || y >= image.height || x < 0 || x >= image.width) {
          sources[position] = zeros_;
        } else {
          const int64_t offset = (image.offset + y * image.width + x) * pass_.inputs + channel;
          sources[position] = view_elements(pass_.dtype, pass_.input, offset, channels,
                                            copies_ + position * row_pitch_);
        }
      }
    }
    float* target = matrices_ + row * row_pitch_;
    rows_[row] = target;
    for (int64_t next = 0; next < channels; next += kWidth) {
      const int64_t c = std::min(next, channels - kWidth);  // The last vector may overlap.
      transform<kInputSide, kInputSide, spread_input>(
          [&](int position) { return load(sources[position] + c); },
          [&](int position, Floats value) { store(target + position * pitch + c, value); });
    }
  }
  std::fill(rows_ + count, rows_ + round_up(count, kRowUnit), matrices_);
}

}  // namespace torchragged::conv::winograd
