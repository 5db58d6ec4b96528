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
  const Phase& phase = pass.phases[0];
  return pass.groups == 1 && std::min(pass.inputs, pass.outputs) >= kLeastChannels &&
         plain(phase.y) && plain(phase.x) && phase.z.taps <= kMaxDepthTaps && phase.z.step == 1;
}

Tiling::Tiling(const Pass& pass) : pass_(pass), firsts_(pass.to.count + 1) {
  const Phase& phase = pass.phases[0];
  for (int32_t index = 0; index < pass.to.count; ++index) {
    const Image& image = pass.to.host[index];
    firsts_[index + 1] = firsts_[index] + image.depth() *
                                              tiles_along(image.height, phase.y.dilation) *
                                              tiles_along(image.width, phase.x.dilation);
  }
}

bool Tiling::pays(const Context& context) const {
  if (const int64_t forced = context.option("conv_winograd")) return forced > 0;
  // In multiplications for each pair of an input and an output channel.
  constexpr double kTileTransform = 400, kWeightTransform = 300;
  const double depth_taps = pass_.phases[0].z.taps;
  const double per_tile =
      kPositions * 1.15 +
      (kTileTransform / pass_.inputs + kTileTransform / pass_.outputs) / depth_taps;
  return count() * per_tile + kWeightTransform < static_cast<double>(kTaps) * pass_.to.pixels;
}

void Tiling::list(int64_t begin, int64_t count, Tile* tiles) const {
  const Phase& phase = pass_.phases[0];
  auto image = static_cast<int32_t>(std::ranges::upper_bound(firsts_, begin) - firsts_.begin() - 1);
  for (int64_t i = 0; i < count; ++image) {
    const int32_t across = tiles_along(pass_.to.host[image].width, phase.x.dilation);
    const int32_t depth = pass_.to.host[image].depth();
    for (; i < count && begin + i < firsts_[image + 1]; ++i) {
      const int32_t index = begin + i - firsts_[image], column = index / depth;
      tiles[i] = {image, index % depth, first_output(column / across, phase.y.dilation),
                  first_output(column % across, phase.x.dilation)};
    }
  }
}

std::array<int32_t, kOutputs> Tiling::pixels(const Tile& tile) const {
  const Phase& phase = pass_.phases[0];
  const Image& image = pass_.to.host[tile.image];
  const int64_t slice = image.offset + int64_t{tile.z} * image.height * image.width;
  std::array<int32_t, kOutputs> rows;
  for (int index = 0; index < kOutputs; ++index) {
    const int64_t y = tile.y + index / kOutputSide * phase.y.dilation;
    const int64_t x = tile.x + index % kOutputSide * phase.x.dilation;
    rows[index] = y < image.height && x < image.width ? slice + y * image.width + x : -1;
  }
  return rows;
}

InputTiles::InputTiles(const Pass& pass, int64_t capacity, int64_t channels, Arena& arena)
    : pass_(pass),
      capacity_(round_up(capacity, kRowUnit)),
      row_pitch_(spaced<float>(channels)),
      pitch_(spaced<float>((1 + pass.phases[0].z.taps * capacity) * row_pitch_)),
      matrices_(arena.take<float>(kPositions * pitch_)),
      zeros_(arena.take<float>(row_pitch_)),
      copies_(arena.take<float>(is_narrow(pass.dtype) ? kPositions * row_pitch_ : 0)),
      rows_(arena.take<const float*>(pass.phases[0].z.taps * capacity_)) {}

// The first row of each matrix stands for the slices outside a volume.
void InputTiles::start() {
  std::fill_n(zeros_, row_pitch_, 0.f);
  for (int position = 0; position < kPositions; ++position)
    std::fill_n(matrices_ + offset(position), row_pitch_, 0.f);
}

void InputTiles::fill(const Tile* tiles, int64_t count, int64_t channel, int64_t channels) {
  const Axis& axis = pass_.phases[0].z;
  float* next = matrices_;
  for (int64_t row = 0; row < count; ++row) {
    const Tile& tile = tiles[row];
    const int64_t depth = pass_.from.host[tile.image].depth();
    // Then the tile `dilation` back is of this column, and had these slices at its later taps.
    const bool follows = axis.stride == 1 && std::min<int64_t>(row, tile.z) >= axis.dilation;
    for (int64_t tap = 0; tap < axis.taps; ++tap) {
      const float*& pointer = rows_[tap * capacity_ + row];
      const int64_t z = axis.start + tile.z * axis.stride + tap * axis.dilation;
      if (follows && tap + 1 < axis.taps) {
        pointer = rows_[(tap + 1) * capacity_ + row - axis.dilation];
      } else if (z < 0 || z >= depth) {
        pointer = matrices_;
      } else {
        pointer = next += row_pitch_;
        transform_slice(tile, z, channel, channels, next);
      }
    }
  }
  for (int64_t tap = 0; tap < axis.taps; ++tap) {
    const float** rows = rows_ + tap * capacity_;
    std::fill(rows + count, rows + round_up(count, kRowUnit), matrices_);
  }
}

void InputTiles::transform_slice(const Tile& tile, int64_t z, int64_t channel, int64_t channels,
                                 float* target) {
  const Phase& phase = pass_.phases[0];
  const Image& image = pass_.from.host[tile.image];
  const int64_t pitch = pitch_, plane = int64_t{image.height} * image.width;
  const int64_t slice = image.offset + z * plane;
  const float* sources[kPositions];
  for (int i = 0, position = 0; i < kInputSide; ++i) {
    const int64_t y = tile.y + phase.y.start + i * phase.y.dilation;
    for (int j = 0; j < kInputSide; ++j, ++position) {
      const int64_t x = tile.x + phase.x.start + j * phase.x.dilation;
      if (y < 0 || y >= image.height || x < 0 || x >= image.width) {
        sources[position] = zeros_;
      } else {
        const int64_t offset = (slice + y * image.width + x) * pass_.inputs + channel;
        sources[position] = view_elements(pass_.dtype, pass_.input, offset, channels,
                                          copies_ + position * row_pitch_);
      }
    }
  }
  const int64_t to_next_tile = kOutputSide * pass_.inputs * int64_t{sizeof(float)};
  for (int64_t next = 0; next < channels; next += kWidth) {
    const int64_t c = std::min(next, channels - kWidth);  // The last vector may overlap.
    transform<kInputSide, kInputSide, spread_input>(
        [&](int position) {
          // What the next tile along x reads, and this one does not.
          if (position % kInputSide >= kInputSide - kOutputSide)
            prefetch(sources[position] + c, to_next_tile);
          return load(sources[position] + c);
        },
        [&](int position, Floats value) { store(target + position * pitch + c, value); });
  }
}

}  // namespace torchragged::conv::winograd
