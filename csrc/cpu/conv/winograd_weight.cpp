// The weight gradient by Winograd's method: G'[the sum over tiles of (B' x B) * (A dy A')]G.
#include "cpu/conv/weights.h"
#include "cpu/conv/winograd.h"

namespace torchragged::conv {
namespace winograd {
namespace {

constexpr int64_t kBlockChannels = 128;
constexpr int64_t kBatchTiles = 64;

struct Plan {
  Plan(Context& context, const WeightPass& p, const Tiling& tiling) : p(p), tiling(tiling) {
    const Pass& pass = p.pass;
    const int64_t tiles = tiling.count(), depth_taps = pass.phases[0].z.taps;
    threads = useful_threads(context, static_cast<double>(tiles + kRowUnit) * kPositions *
                                          depth_taps * pass.inputs * pass.outputs);
    // With a unit of one channel, no block is narrower than a vector.
    const int64_t channels = depth_taps == 1 ? kBlockChannels : kBlockChannels / 2;
    blocks = {Split(1, 1), Split::by_size(pass.inputs, channels),
              Split::by_size(pass.outputs, channels, kPanelWidth<float>)};
    parts = split_sum(tiles, 96, blocks.count(), threads);
    batch = std::min(kBatchTiles, parts.largest());
  }

  const WeightPass& p;
  const Tiling& tiling;
  int64_t threads, batch;
  Blocks blocks;
  Split parts;
  const WeightSums<float>* sums = nullptr;
  mutable std::atomic<bool> spoilt = false;
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : plan_(plan),
        pass_(plan.p.pass),
        depth_taps_(pass_.phases[0].z.taps),
        pitch_(plan.sums->pitch()),
        grad_pitch_(spaced<float>(plan.batch * pitch_)),
        product_pitch_(spaced<float>(depth_taps_ * plan.blocks.inputs.largest() * pitch_)),
        inputs_(pass_, plan.batch, plan.blocks.inputs.largest(), arena),
        tiles_(arena.take<Tile>(plan.batch)),
        grads_(arena.take<float>(kPositions * grad_pitch_)),
        products_(arena.take<float>(kPositions * product_pitch_)),
        copies_(arena.take<float>((kOutputs + 1) * pitch_)),
        sums_(arena.take<float>(plan.sums->private_size())) {}

  void start() {
    inputs_.start();
    std::fill_n(copies_, (kOutputs + 1) * pitch_, 0.f);
  }

  void run(int64_t job) {
    const Block block = plan_.sums->block(job);
    const int64_t part = plan_.sums->part(job);
    const Split batches = Split::by_size(plan_.parts.size(part), plan_.batch);
    std::fill_n(products_, kPositions * product_pitch_, 0.f);
    for (int64_t index = 0; index < batches.pieces(); ++index) {
      const int64_t count = batches.size(index);
      plan_.tiling.list(plan_.parts.begin(part) + batches.begin(index), count, tiles_);
      inputs_.fill(tiles_, count, block.input, block.inputs);
      read_grads(block, count);
      add_products(block, count);
    }
    float* sums = plan_.sums->begin(job, sums_);
    collect(block, sums);
    plan_.sums->end(job, sums);
  }

 private:
  void read_grads(const Block& block, int64_t count) {
    const float* zeros = copies_ + kOutputs * pitch_;
    const int64_t pitch = grad_pitch_;
    for (int64_t row = 0; row < count; ++row) {
      const std::array<int32_t, kOutputs> pixels = plan_.tiling.pixels(tiles_[row]);
      const float* sources[kOutputs];
      for (int i = 0; i < kOutputs; ++i) {
        sources[i] = pixels[i] < 0 ? zeros
                                   : view_grads(plan_.p, pixels[i] * pass_.outputs + block.output,
                                                block.outputs, copies_ + i * pitch_);
      }
      for_each_panel<float>(block.outputs, [&](int64_t column, int64_t width, int64_t) {
        for (int64_t lane = 0; lane < width; lane += kWidth) {
          float* target = grads_ + column * count + row * width + lane;
          transform<kOutputSide, kInputSide, spread_output>(
              [&](int i) { return load(sources[i] + column + lane); },
              [&](int position, Floats value) { store(target + position * pitch, value); });
        }
      });
    }
  }

  void add_products(const Block& block, int64_t count) {
    ColumnProduct<float> product{};
    product.count = count;
    product.depth = block.inputs;
    for (int position = 0; position < kPositions; ++position) {
      product.row_offset = inputs_.offset(position);
      for_each_panel<float>(block.outputs, [&](int64_t column, int64_t width, int64_t) {
        product.panel = grads_ + position * grad_pitch_ + column * count;
        product.width = product.output_pitch = width;
        product.output =
            products_ + position * product_pitch_ + column * depth_taps_ * block.inputs;
        for (int64_t z = 0; z < depth_taps_; ++z, product.output += block.inputs * width) {
          product.rows = inputs_.rows() + z * inputs_.table_pitch();
          multiply(product);
        }
      });
    }
  }

  void collect(const Block& block, float* sums) {
    const int64_t pitch = product_pitch_, tap_pitch = block.inputs * pitch_;
    FiniteCheck check;
    for_each_panel<float>(block.outputs, [&](int64_t column, int64_t width, int64_t) {
      const float* products = products_ + column * depth_taps_ * block.inputs;
      for (int64_t row = 0; row < depth_taps_ * block.inputs; ++row) {
        const int64_t z = row / block.inputs, input = row % block.inputs;
        for (int64_t lane = 0; lane < width; lane += kWidth, products += kWidth) {
          float* target = sums + z * kTaps * tap_pitch + input * pitch_ + column + lane;
          transform<kInputSide, kKernelSide, collect_weight>(
              [&](int position) { return load(products + position * pitch); },
              [&](int tap, Floats value) {
                check.add(value);
                store(target + tap * tap_pitch, value);
              });
        }
      }
    });
    if (!check.passed()) plan_.spoilt = true;
  }

  const Plan& plan_;
  const Pass& pass_;
  int64_t depth_taps_, pitch_, grad_pitch_, product_pitch_;
  InputTiles inputs_;
  Tile* tiles_;
  float *grads_, *products_, *copies_, *sums_;
};

}  // namespace
}  // namespace winograd

bool weight_grad_winograd(Context& context, const WeightPass& p) {
  using namespace winograd;
  if (!Tiling::fits(p.pass)) return false;
  const Tiling tiling(p.pass);
  if (!tiling.pays(context)) return false;
  Plan plan(context, p, tiling);
  const WeightSums<float> sums(context, p, plan.blocks, plan.parts.pieces());
  plan.sums = &sums;
  run_jobs<Worker>(context, plan, plan.threads, sums.jobs());
  if (plan.spoilt) return false;  // The transforms spread a NaN or an infinity over all taps.
  sums.finish(context);
  return true;
}

}  // namespace torchragged::conv
