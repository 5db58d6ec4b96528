// The forward pass and the input gradient as a matrix product whose rows are output pixels.
//
// A job is a block of output channels over a part of the pixels. A thread packs the block's
// weights, which then stay in its cache, and walks the part in chunks.
#include "cpu/conv_gather.h"
#include "cpu/conv_output.h"

namespace torchragged::conv {
namespace {

constexpr int64_t kBlockBytes = 256 << 10;
constexpr int64_t kChunkPixels = 96;

// Whole groups, or some outputs of one group.
struct Block {
  int64_t group, groups, output, outputs;
};

template <class A>
struct Plan {
  Plan(Context& context, const Pass& pass) : pass(pass) {
    const Phase& phase = pass.phases[0];
    const int64_t depth = pass.taps() * pass.inputs, unit = kPanelVectors * kLanes<A>;
    const double area = static_cast<double>(phase.y.step) * phase.x.step;
    const double weights =
        static_cast<double>(depth) * pass.groups * round_up(pass.outputs, kLanes<A>);
    threads = useful_threads(context, (pass.to.pixels / area + kRowUnit) * weights);
    const int64_t columns = std::max<int64_t>(kBlockBytes / sizeof(A) / depth, unit);
    splits = ceil_div(pass.outputs, round_up(columns, unit));
    block_groups = std::clamp<int64_t>(columns / round_up(pass.outputs, kLanes<A>), 1, pass.groups);
    block_outputs = std::min(ceil_div(ceil_div(pass.outputs, unit), splits) * unit,
                             round_up(pass.outputs, kLanes<A>));
    blocks = ceil_div(pass.groups, block_groups) * splits;
    chunk =
        std::min<int64_t>(kChunkPixels * std::min(area, 4.0), round_up(pass.to.pixels, kRowUnit));
    // With few pixels, packing is much of the work, and threads should not repeat each other's.
    const bool by_block = blocks >= 4 * threads && pass.to.pixels < 2048 * area;
    parts = threads == 1 || by_block
                ? 1
                : std::min(ceil_div<int64_t>(pass.to.pixels, chunk), 16 * threads);
  }

  Block block(int64_t index) const {
    const int64_t group = index / splits * block_groups, unit = kPanelVectors * kLanes<A>;
    const int64_t output = part_begin(pass.outputs, splits, index % splits, unit);
    return {group, std::min(block_groups, pass.groups - group), output,
            part_begin(pass.outputs, splits, index % splits + 1, unit) - output};
  }

  const Pass& pass;
  const SharedSums* shared = nullptr;
  int64_t threads, splits, block_groups, block_outputs, blocks, chunk, parts;
};

template <class A>
class Worker {
 public:
  Worker(const Plan<A>& plan, Arena& arena)
      : plan_(plan),
        pass_(plan.pass),
        pitch_(plan.block_groups * plan.block_outputs),
        gather_(pass_, plan.chunk, plan.block_groups * pass_.inputs, arena),
        output_(pass_, *plan.shared, pitch_, arena),
        weights_(arena.take<A>(pass_.taps() * pass_.inputs * pitch_)),
        bias_(arena.take<A>(pitch_)),
        sums_(arena.take<A>(plan.chunk * pitch_)),
        targets_(arena.take<A*>(plan.chunk)) {}

  void start() { gather_.start(); }

  void run(int64_t job) {
    const int64_t index = job / plan_.parts, part = job % plan_.parts;
    const Block block = plan_.block(index);
    if (std::exchange(packed_, index) != index) pack(block);
    output_.begin(part, block.group * pass_.outputs + block.output, block.groups * block.outputs);
    const int64_t end = part_begin(pass_.to.pixels, plan_.parts, part + 1, kRowUnit);
    for (int64_t begin = part_begin(pass_.to.pixels, plan_.parts, part, kRowUnit); begin < end;
         begin += plan_.chunk) {
      run_chunk(block, begin, std::min(begin + plan_.chunk, end));
    }
    output_.end();
  }

 private:
  void pack(const Block& block) {
    std::fill_n(bias_, pitch_, A(0));
    if (pass_.bias) {
      read_elements(pass_.dtype, pass_.bias, block.group * pass_.outputs + block.output, 1,
                    block.groups * block.outputs, bias_);
    }
    A* panel = weights_;
    for (const Phase& phase : pass_.phases) {
      for (int64_t group = block.group; group < block.group + block.groups; ++group) {
        for (int64_t column = 0, width = 0; column < block.outputs; column += width) {
          width = panel_width<A>(block.outputs - column);
          const int64_t used = std::min(width, block.outputs - column);
          const int64_t first =
              group * pass_.weight_group + (block.output + column) * pass_.weight_out;
          for (int64_t tap = 0; tap < phase.taps(); ++tap) {
            const int64_t offset =
                first + phase.weight_offset(tap / phase.x.taps, tap % phase.x.taps);
            for (int64_t in = 0; in < pass_.inputs; ++in, panel += width) {
              read_elements(pass_.dtype, pass_.weight, offset + in * pass_.weight_in,
                            pass_.weight_out, used, panel);
              std::fill(panel + used, panel + width, A(0));
            }
          }
        }
      }
    }
  }

  void run_chunk(const Block& block, int64_t begin, int64_t end) {
    const int64_t channel = block.group * pass_.outputs + block.output;
    for (int64_t pixel = begin; pass_.has_gaps && pixel < end; ++pixel) {
      write_elements(pass_.dtype, bias_, block.groups * block.outputs, pass_.output,
                     pixel * pass_.out_channels() + channel, 1);
    }
    const bool in_place = Output<A>::is_direct(pass_) && block.outputs % kLanes<A> == 0;
    A* output = static_cast<A*>(pass_.output) + channel;
    RowProduct<A> product{};
    product.rows = gather_.table();
    product.pitch = gather_.pitch();
    product.panel = weights_;
    product.outputs = targets_;
    for (const Phase& phase : pass_.phases) {
      const int64_t count = gather_.collect(phase, begin, end, block.group * pass_.inputs,
                                            block.groups * pass_.inputs);
      const int32_t* pixels = gather_.pixels();
      for (int64_t i = 0; i < round_up(count, kRowUnit); ++i) {
        targets_[i] =
            in_place && i < count ? output + pixels[i] * pass_.out_channels() : sums_ + i * pitch_;
      }
      product.count = count;
      product.segments = gather_.segments(phase);
      product.depth = gather_.taps_per_segment(phase) * pass_.inputs;
      // A panel's padding lands on the next group's columns, which are written after it.
      for (int64_t group = 0; group < block.groups; ++group) {
        for (int64_t column = 0; column < block.outputs; column += product.width) {
          product.width = panel_width<A>(block.outputs - column);
          product.row_offset = group * pass_.inputs;
          product.output_offset = group * block.outputs + column;
          product.bias = bias_ + product.output_offset;
          multiply(product);
          product.panel += phase.taps() * pass_.inputs * product.width;
        }
      }
      if (!in_place) {
        output_.put(sums_, pitch_, pixels, count);
      } else if (pass_.residual || pass_.activation != Activation::kNone) {
        output_.put(targets_[0], pass_.out_channels(), pixels, count);
      }
    }
  }

  const Plan<A>& plan_;
  const Pass& pass_;
  int64_t pitch_, packed_ = -1;
  Gather<A> gather_;
  Output<A> output_;
  A *weights_, *bias_, *sums_;
  A** targets_;
};

}  // namespace

template <class A>
void convolve_direct(Context& context, const Pass& pass) {
  Plan<A> plan(context, pass);
  const SharedSums shared(context, pass, plan.parts);
  plan.shared = &shared;
  run_jobs<Worker<A>>(context, plan, plan.threads, plan.blocks * plan.parts);
  shared.finish();
}

template void convolve_direct<float>(Context&, const Pass&);
template void convolve_direct<double>(Context&, const Pass&);

}  // namespace torchragged::conv
