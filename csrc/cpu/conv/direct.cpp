// The forward pass and the input gradient as a matrix product whose rows are output pixels.
//
// A job is a block of output channels over a part of the pixels. A thread packs the block's
// weights, which then stay in its cache, and walks the part in chunks.
#include "cpu/conv/depthwise.h"
#include "cpu/conv/gather.h"
#include "cpu/conv/output.h"
#include "cpu/conv/pairs.h"
#include "cpu/conv/weights.h"

namespace torchragged::conv {
namespace {

constexpr int64_t kBlockBytes = int64_t{256} * 1024;
constexpr int64_t kChunkPixels = 96;
constexpr int64_t kLeastFetchingDepth = 24;  // A shallower product has no time to fetch in.

template <class A>
struct Plan {
  Plan(Context& context, const Pass& pass)
      : pass(pass),
        depthwise(is_depthwise(pass)),
        dots(pass.outputs <= std::min(kMaxDotColumns, kLanes<A> / 2) &&
             pass.inputs % kLanes<A> == 0),
        pairs(!depthwise && !dots && takes_pairs(context, pass)),
        gathered(pairs ? in_pairs(pass) : pass) {
    const int64_t pixels = pass.to.pixels, depth = pass.taps() * gathered.inputs;
    const int64_t phase_area = pass.phases[0].cell();
    const int64_t rows = pixels / phase_area;
    const int64_t columns = depthwise ? pass.outputs : round_up(pass.outputs, kLanes<A>);
    threads = useful_threads(context,
                             static_cast<double>(rows + kRowUnit) * depth * pass.groups * columns);
    const int64_t room = std::min<int64_t>(kBlockBytes / sizeof(A) / depth, 1024);
    blocks = {Split::by_size(pass.groups, room / columns, depthwise ? kLanes<A> : 1),
              Split(pass.inputs, 1), Split::by_size(pass.outputs, room, kPanelWidth<A>)};
    pitch = round_up(
        blocks.groups.largest() * std::min(columns, round_up(blocks.outputs.largest(), kLanes<A>)),
        kLanes<A>);
    // Where a pixel takes little work, a longer chunk spreads the cost of its table.
    const int64_t scale = (depthwise && pitch <= 32 ? 2 : 1) * std::min<int64_t>(phase_area, 4);
    chunk = std::min(kChunkPixels * scale, round_up(pixels, kRowUnit));
    const int64_t pieces =
        std::min(ceil_div(pixels, chunk), ceil_div(32 * threads, blocks.count()));
    parts = Split(pixels, threads == 1 ? 1 : pieces, kRowUnit);
  }

  const Pass& pass;
  bool depthwise, dots, pairs;
  Pass gathered;
  int64_t threads, pitch, chunk;
  Blocks blocks;
  Split parts;
  const SharedSums* shared = nullptr;
};

template <class A>
class Worker {
 public:
  Worker(const Plan<A>& plan, Arena& arena)
      : plan_(plan),
        pass_(plan.pass),
        inputs_(plan.gathered.inputs),
        gather_(plan.gathered, plan.chunk, plan.blocks.groups.largest() * inputs_, false, arena),
        output_(pass_, *plan.shared, plan.pitch, arena),
        weights_(arena.take<A>(pass_.taps() * pass_.inputs * plan.pitch)),
        bias_(arena.take<A>(plan.pitch)),
        sums_(arena.take<A>(plan.chunk * plan.pitch)),
        targets_(arena.take<A*>(plan.chunk)) {}

  void start() { gather_.start(); }

  void run(int64_t job) {
    const int64_t index = job / plan_.parts.pieces(), part = job % plan_.parts.pieces();
    const Block block = plan_.blocks[index];
    if (std::exchange(packed_, index) != index) pack(block);
    output_.begin(part, first_channel(block), block.groups * block.outputs);
    const int64_t end = plan_.parts.end(part);
    for (int64_t begin = plan_.parts.begin(part); begin < end; begin += plan_.chunk) {
      run_chunk(block, begin, std::min(begin + plan_.chunk, end));
    }
    output_.end();
  }

 private:
  int64_t first_channel(const Block& block) const {
    return block.group * pass_.outputs + block.output;
  }

  void pack(const Block& block) {
    read_bias(pass_, first_channel(block), block.groups * block.outputs, bias_, plan_.pitch);
    A* panel = weights_;
    for (const Phase& phase : pass_.phases) {
      if (plan_.depthwise) {
        pack_weights(pass_, phase, block, panel, plan_.pitch);
        panel += phase.taps() * pass_.inputs * plan_.pitch;
        continue;
      }
      for (int64_t group = block.group; group < block.group + block.groups; ++group) {
        for_each_panel<A>(block.outputs, [&](int64_t column, int64_t width, int64_t used) {
          const int64_t depth = phase.taps() * pass_.inputs, output = block.output + column;
          if (plan_.dots) {
            for (int64_t i = 0; i < used; ++i) {
              pack_weights(pass_, phase, {group, 1, 0, pass_.inputs, output + i, 1},
                           panel + i * depth, 1);
            }
          } else {
            pack_weights(pass_, phase, {group, 1, 0, pass_.inputs, output, used}, panel, width);
          }
          if constexpr (kMayBePairs<A>) {
            if (plan_.pairs) pair_rows(panel, depth, width);
          }
          panel += phase.taps() * inputs_ * width;
        });
      }
    }
  }

  void run_chunk(const Block& block, int64_t begin, int64_t end) {
    for (int64_t pixel = begin; pass_.has_gaps && pixel < end; ++pixel) {
      write_elements(pass_.dtype, bias_, block.groups * block.outputs, pass_.output,
                     pixel * pass_.out_channels() + first_channel(block));
    }
    const bool in_place = Output<A>::is_direct(pass_);
    const A* weights = weights_;
    for (const Phase& phase : pass_.phases) {
      const int64_t count =
          gather_.collect(phase, begin, end, block.group * inputs_, block.groups * inputs_);
      const int32_t* pixels = gather_.pixels();
      int64_t row = 0;
      for (; in_place && row < count; ++row) targets_[row] = output_.place(pixels[row]);
      for (; row < round_up(count, kRowUnit); ++row)
        targets_[row] = sums_ + row * block.groups * block.outputs;
      weights = multiply_phase(block, phase, count, weights);
      output_.put(targets_, pixels, count);
    }
  }

  // Returns the weights of the next phase.
  const A* multiply_phase(const Block& block, const Phase& phase, int64_t count, const A* weights) {
    if (plan_.depthwise) {
      const bool strided = phase.x.stride > 1 && std::min(phase.y.taps, phase.x.taps) > 1;
      multiply(DepthwiseProduct<A>{.rows = gather_.table(),
                                   .count = count,
                                   .taps = phase.taps(),
                                   .pitch = gather_.pitch(),
                                   .channels = block.groups * block.outputs,
                                   .group_size = pass_.inputs,
                                   .weights = weights,
                                   .bias = bias_,
                                   .weight_pitch = plan_.pitch,
                                   .fresh_line = strided ? phase.x.taps : 0,
                                   .outputs = targets_});
      return weights + phase.taps() * pass_.inputs * plan_.pitch;
    }
    RowProduct<A> product{};
    product.rows = gather_.table();
    product.count = count;
    product.segments = gather_.segments(phase);
    product.pitch = gather_.pitch();
    product.depth = gather_.taps_per_segment(phase) * inputs_;
    product.pairs = plan_.pairs;
    product.panel = weights;
    product.outputs = targets_;
    product.to_residual = output_.to_residual();
    product.cold_outputs = Output<A>::is_direct(pass_) && product.depth >= kLeastFetchingDepth;
    for (int64_t group = 0; group < block.groups; ++group) {
      for_each_panel<A>(block.outputs, [&](int64_t column, int64_t width, int64_t used) {
        product.width = width;
        product.used = used;
        product.row_offset = group * inputs_;
        product.output_offset = group * block.outputs + column;
        product.bias = bias_ + product.output_offset;
        plan_.dots ? multiply_dots(product) : multiply(product);
        product.panel += phase.taps() * inputs_ * width;
      });
    }
    return product.panel;
  }

  const Plan<A>& plan_;
  const Pass& pass_;
  int64_t inputs_;  // Of a group, in the elements that are gathered.
  int64_t packed_ = -1;
  Gather<A> gather_;
  Output<A> output_;
  A *weights_, *bias_, *sums_;
  A** targets_;
};

}  // namespace

template <class A>
void convolve_direct(Context& context, const Pass& pass) {
  Plan<A> plan(context, pass);
  context.note(plan.depthwise ? "depthwise"
               : plan.dots    ? "dot products"
               : plan.pairs   ? "bfloat16 pairs"
                              : "matrix product");
  const SharedSums shared(context, pass, plan.parts.pieces());
  plan.shared = &shared;
  run_jobs<Worker<A>>(context, plan, plan.threads, plan.blocks.count() * plan.parts.pieces());
  shared.finish();
}

template void convolve_direct<float>(Context&, const Pass&);
template void convolve_direct<double>(Context&, const Pass&);

}  // namespace torchragged::conv
