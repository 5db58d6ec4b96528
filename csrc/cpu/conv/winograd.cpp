// The forward pass and the input gradient by Winograd's method.
//
// Transformed weights are four times the size of the weights. With many tiles and few channels,
// all threads share one copy of them and take a few tiles at a time. Otherwise a thread takes many
// tiles, and transforms each panel of weights just before it uses it.
#include "cpu/conv/winograd.h"

#include <memory>

#include "cpu/conv/output.h"
#include "cpu/conv/weights.h"

namespace torchragged::conv {
namespace winograd {
namespace {

constexpr int64_t kSharedWeightBytes = 4'000'000;
constexpr int64_t kLongBatchBytes = 6'000'000;
constexpr int64_t kShortBatchTiles = kRowUnit;
constexpr int64_t kBlockOutputs = 64;

int64_t summed_inputs(const Pass& pass) { return pass.phases[0].z.taps * pass.inputs; }

int64_t panel_pitch(const Pass& pass, int64_t width) {
  return spaced<float>(summed_inputs(pass) * width);
}

// Writes 36 matrices of [tap along z][input][width], `panel_pitch` apart.
void transform_panel(const Pass& pass, int64_t output, int64_t width, int64_t used, float* panel) {
  constexpr int64_t kInputs = 16;
  alignas(64) float taps[kInputs * kMaxDepthTaps * kTaps * kMaxPanelVectors * kWidth];
  const int64_t pitch = panel_pitch(pass, width);
  for (int64_t input = 0; input < pass.inputs; input += kInputs) {
    const int64_t inputs = std::min(kInputs, pass.inputs - input), size = inputs * width;
    pack_weights(pass, pass.phases[0], {0, 1, input, inputs, output, used}, taps, width);
    for (int64_t z = 0; z < pass.phases[0].z.taps; ++z) {
      for (int64_t i = 0; i < size; i += kWidth) {
        const float* source = taps + z * kTaps * size + i;
        float* target = panel + (z * pass.inputs + input) * width + i;
        transform<kKernelSide, kInputSide, spread_weight>(
            [&](int tap) { return load(source + tap * size); },
            [&](int position, Floats value) { store(target + position * pitch, value); });
      }
    }
  }
}

struct Plan {
  Plan(Context& context, const Pass& pass, const Tiling& tiling) : pass(pass), tiling(tiling) {
    const int64_t tiles = tiling.count();
    const int64_t tile_bytes = kPositions * pass.inputs * int64_t{sizeof(float)};
    threads = useful_threads(context, static_cast<double>(tiles + kRowUnit) * kPositions *
                                          summed_inputs(pass) * pass.outputs);
    const bool small = tile_bytes * pass.phases[0].z.taps * pass.outputs <= kSharedWeightBytes;
    const bool reused = tiles >= 2 * kShortBatchTiles * threads;
    const int64_t forced = context.option("conv_share_weights");
    shares_weights = forced ? forced > 0 : small && reused;
    if (shares_weights) {
      batch = kShortBatchTiles;
      parts = Split(tiles, threads == 1 ? 1 : 32 * threads, batch);
      columns = Split::by_size(pass.outputs, kBlockOutputs, kPanelWidth<float>);
    } else {
      parts = Split::by_size(tiles, std::max(kLongBatchBytes / tile_bytes, kRowUnit),
                             tile_height(kPanelVectors));
      batch = parts.largest();
      columns = Split::by_size(pass.outputs, kPanelWidth<float>, kPanelWidth<float>);
    }
    pitch = round_up(columns.largest(), kWidth);
    for (int64_t index = 0; index < columns.pieces(); ++index) {
      int64_t size = 0;
      for_each_panel<float>(columns.size(index), [&](int64_t, int64_t width, int64_t) {
        size += kPositions * panel_pitch(pass, width);
      });
      block_size = std::max(block_size, size);
    }
  }

  void transform_block(int64_t index, float* block) const {
    for_each_panel<float>(columns.size(index), [&](int64_t column, int64_t width, int64_t used) {
      transform_panel(pass, columns.begin(index) + column, width, used, block);
      block += kPositions * panel_pitch(pass, width);
    });
  }

  const Pass& pass;
  const Tiling& tiling;
  bool shares_weights;
  int64_t threads, batch, pitch, block_size = 0;
  Split parts, columns;
  float* weights = nullptr;
  const SharedSums* shared = nullptr;
  bool* spoilt = nullptr;  // For each image, whether an output of it is not finite.
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : plan_(plan),
        pass_(plan.pass),
        capacity_(round_up(plan.batch, kRowUnit)),
        channels_(plan.shares_weights ? round_up(pass_.outputs, kWidth) : plan.pitch),
        product_pitch_(spaced<float>(capacity_ * channels_)),
        inputs_(pass_, plan.batch, pass_.inputs, arena),
        output_(pass_, *plan.shared, channels_, arena),
        tiles_(arena.take<Tile>(plan.batch)),
        weights_(arena.take<float>(plan.shares_weights ? 0 : plan.block_size)),
        products_(arena.take<float>(kPositions * product_pitch_)),
        product_rows_(arena.take<float*>(capacity_)),
        bias_(arena.take<float>(channels_)),
        sums_(arena.take<float>(kOutputs * channels_)) {}

  void start() {
    inputs_.start();
    for (int64_t row = 0; row < capacity_; ++row) product_rows_[row] = products_ + row * channels_;
  }

  void run(int64_t job) {
    if (plan_.shares_weights) {
      run_all_columns(job);
    } else {
      run_block(job / plan_.columns.pieces(), job % plan_.columns.pieces());
    }
  }

 private:
  void run_all_columns(int64_t part) {
    begin_output(part, 0, pass_.outputs);
    const int64_t end = plan_.parts.end(part);
    for (int64_t begin = plan_.parts.begin(part); begin < end; begin += plan_.batch) {
      read_tiles(begin, std::min(plan_.batch, end - begin));
      for (int64_t index = 0; index < plan_.columns.pieces(); ++index) {
        multiply_block(plan_.weights + index * plan_.block_size, plan_.columns.begin(index),
                       plan_.columns.size(index));
      }
      write_tiles(pass_.outputs);
    }
    output_.end();
  }

  void run_block(int64_t part, int64_t index) {
    if (std::exchange(part_, part) != part)
      read_tiles(plan_.parts.begin(part), plan_.parts.size(part));
    const int64_t outputs = plan_.columns.size(index);
    plan_.transform_block(index, weights_);
    multiply_block(weights_, 0, outputs);
    begin_output(part, plan_.columns.begin(index), outputs);
    write_tiles(outputs);
    output_.end();
  }

  void begin_output(int64_t part, int64_t channel, int64_t outputs) {
    read_bias(pass_, channel, outputs, bias_, channels_);
    output_.begin(part, channel, outputs);
  }

  void read_tiles(int64_t begin, int64_t count) {
    count_ = count;
    plan_.tiling.list(begin, count, tiles_);
    inputs_.fill(tiles_, count, 0, pass_.inputs);
  }

  void multiply_block(const float* block, int64_t first, int64_t outputs) {
    static constexpr float kZeros[kMaxPanelVectors * kWidth] = {};
    RowProduct<float> product{};
    product.rows = inputs_.rows();
    product.count = count_;
    product.segments = pass_.phases[0].z.taps;
    product.pitch = inputs_.table_pitch();
    product.depth = pass_.inputs;
    product.bias = kZeros;
    product.outputs = product_rows_;
    for (int position = 0; position < kPositions; ++position) {
      const float* panels = block;
      product.row_offset = inputs_.offset(position);
      for_each_panel<float>(outputs, [&](int64_t column, int64_t width, int64_t) {
        product.panel = panels + position * panel_pitch(pass_, width);
        product.next_panel = product.panel + panel_pitch(pass_, width);
        product.width = product.used = width;
        product.output_offset = position * product_pitch_ + first + column;
        multiply(product);
        panels += kPositions * panel_pitch(pass_, width);
      });
    }
  }

  void write_tiles(int64_t outputs) {
    const bool in_place = Output<float>::is_direct(pass_) && outputs % kWidth == 0;
    const int64_t pitch = product_pitch_;
    const int64_t to_next_tile =
        in_place ? kOutputSide * pass_.outputs * int64_t{sizeof(float)} : 0;
    const int64_t to_next_residual = in_place ? to_next_tile + output_.to_residual() : 0;
    for (int64_t row = 0; row < count_; ++row) {
      std::array<int32_t, kOutputs> pixels = plan_.tiling.pixels(tiles_[row]);
      float* targets[kOutputs];
      for (int i = 0; i < kOutputs; ++i) {
        targets[i] = in_place && pixels[i] >= 0 ? output_.place(pixels[i]) : sums_ + i * channels_;
      }
      FiniteCheck check;
      for (int64_t c = 0; c < outputs; c += kWidth) {
        const float* products = product_rows_[row] + c;
        const Floats bias = load(bias_ + c);
        transform<kInputSide, kOutputSide, collect_output>(
            [&](int position) { return load(products + position * pitch); },
            [&](int i, Floats value) {
              // Every position reaches a corner.
              if (i == 0 || i == 3 || i == 12 || i == 15) check.add(value);
              store(targets[i] + c, value + bias);
              prefetch(targets[i] + c, to_next_tile);
              prefetch(targets[i] + c, to_next_residual);
            });
      }
      if (!check.passed()) std::atomic_ref(plan_.spoilt[tiles_[row].image]).store(true);
      int count = 0;
      for (int i = 0; i < kOutputs; ++i) {
        targets[count] = targets[i];
        pixels[count] = pixels[i];
        count += pixels[count] >= 0;
      }
      output_.put(targets, pixels.data(), count);
    }
  }

  const Plan& plan_;
  const Pass& pass_;
  int64_t capacity_, channels_, product_pitch_, part_ = -1, count_ = 0;
  InputTiles inputs_;
  Output<float> output_;
  Tile* tiles_;
  float *weights_, *products_;
  float** product_rows_;
  float *bias_, *sums_;
};

}  // namespace
}  // namespace winograd

bool convolve_winograd(Context& context, const Pass& pass) {
  using namespace winograd;
  if (!Tiling::fits(pass)) return false;
  const Tiling tiling(pass);
  if (!tiling.pays(context)) return false;
  Plan plan(context, pass, tiling);
  const SharedSums shared(context, pass, plan.parts.pieces());
  const auto spoilt = std::make_unique<bool[]>(pass.to.count);
  plan.shared = &shared;
  plan.spoilt = spoilt.get();
  const int64_t blocks = plan.columns.pieces();
  if (plan.shares_weights) {
    plan.weights = context.scratch<float>(blocks * plan.block_size);
    context.parallel_for(blocks, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        plan.transform_block(i, plan.weights + i * plan.block_size);
    });
  }
  run_jobs<Worker>(context, plan, plan.threads,
                   plan.parts.pieces() * (plan.shares_weights ? 1 : blocks));
  shared.finish();
  // The transforms spread a NaN over its tile, and turn an infinity into NaNs.
  if (std::count(plan.spoilt, plan.spoilt + pass.to.count, true) > 0) {
    Pass again = pass;
    again.only = plan.spoilt;
    convolve_direct<float>(context, again);
  }
  return true;
}

}  // namespace torchragged::conv
