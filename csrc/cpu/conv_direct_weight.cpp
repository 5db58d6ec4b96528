// The weight gradient as a matrix product that sums over output pixels.
//
// A job is a block of the gradient over a part of the pixels. Parts are added in a fixed order.
#include "cpu/conv_gather.h"

namespace torchragged::conv {
namespace {

constexpr int64_t kBlockBytes = 192 << 10;
constexpr int64_t kChunkPixels = 192;

// All taps for some inputs and outputs of one group, summed as [tap][input][output].
struct Block {
  int64_t group, input, inputs, output, outputs;
};

template <class A>
struct Plan {
  static constexpr int64_t kUnit = kPanelVectors * kLanes<A>;

  Plan(Context& context, const WeightPass& p) : p(p), pass(p.pass) {
    const int64_t taps = pass.taps(), columns = round_up(pass.outputs, kLanes<A>);
    const double weights = static_cast<double>(taps) * pass.in_channels() * columns;
    threads = useful_threads(context, (pass.to.pixels + kRowUnit) * weights);
    output_splits = ceil_div<int64_t>(pass.outputs, 128);
    pitch = std::min(ceil_div(ceil_div(pass.outputs, kUnit), output_splits) * kUnit, columns);
    const int64_t room = std::max<int64_t>(kBlockBytes / sizeof(A) / taps / pitch, kRowUnit);
    input_splits = ceil_div(pass.inputs, round_up(room, kRowUnit));
    block_inputs =
        std::min(ceil_div(ceil_div(pass.inputs, kRowUnit), input_splits) * kRowUnit, pass.inputs);
    block_size = taps * block_inputs * pitch;
    blocks = pass.groups * input_splits * output_splits;
    chunk = std::min<int64_t>(kChunkPixels, pass.to.pixels);
    parts = threads == 1 ? 1
                         : std::min(ceil_div(8 * threads, blocks),
                                    ceil_div<int64_t>(pass.to.pixels, 2 * chunk));
    if (parts > 1) partial_sums = context.scratch<A>(blocks * parts * block_size);
  }

  Block block(int64_t index) const {
    const int64_t column = index % output_splits, row = index / output_splits % input_splits;
    const int64_t input = part_begin(pass.inputs, input_splits, row, kRowUnit);
    const int64_t output = part_begin(pass.outputs, output_splits, column, kUnit);
    return {index / output_splits / input_splits, input,
            part_begin(pass.inputs, input_splits, row + 1, kRowUnit) - input, output,
            part_begin(pass.outputs, output_splits, column + 1, kUnit) - output};
  }

  void write(const Block& block, const A* sums) const {
    const Phase& phase = pass.phases[0];
    const int64_t first = block.group * pass.weight_group + block.input * pass.weight_in +
                          block.output * pass.weight_out;
    for (int64_t tap = 0; tap < phase.taps(); ++tap) {
      const int64_t offset = first + phase.weight_offset(tap / phase.x.taps, tap % phase.x.taps);
      for (int64_t in = 0; in < block.inputs; ++in, sums += pitch) {
        write_elements(pass.dtype, sums, block.outputs, p.weight_grad, offset + in * pass.weight_in,
                       pass.weight_out);
      }
    }
  }

  const WeightPass& p;
  const Pass& pass;
  int64_t threads, input_splits, output_splits, block_inputs, pitch, block_size, blocks, chunk,
      parts;
  A* partial_sums = nullptr;
};

template <class A>
class Worker {
 public:
  Worker(const Plan<A>& plan, Arena& arena)
      : plan_(plan),
        pass_(plan.pass),
        gather_(pass_, plan.chunk, plan.block_inputs, arena),
        panel_(arena.take<A>(plan.chunk * kMaxPanelVectors * kLanes<A>)),
        sums_(arena.take<A>(plan.parts == 1 ? plan.block_size : 0)) {}

  void start() { gather_.start(); }

  void run(int64_t job) {
    const Block block = plan_.block(job / plan_.parts);
    const int64_t part = job % plan_.parts;
    A* sums = plan_.parts == 1 ? sums_ : plan_.partial_sums + job * plan_.block_size;
    std::fill_n(sums, plan_.block_size, A(0));
    const int64_t end = part_begin(pass_.to.pixels, plan_.parts, part + 1);
    for (int64_t begin = part_begin(pass_.to.pixels, plan_.parts, part); begin < end;
         begin += plan_.chunk) {
      run_chunk(block, begin, std::min(begin + plan_.chunk, end), sums);
    }
    if (plan_.parts == 1) plan_.write(block, sums);
  }

 private:
  void run_chunk(const Block& block, int64_t begin, int64_t end, A* sums) {
    const Phase& phase = pass_.phases[0];
    ColumnProduct<A> product{};
    product.count =
        gather_.collect(phase, begin, end, block.group * pass_.inputs + block.input, block.inputs);
    product.depth = gather_.taps_per_segment(phase) * block.inputs;
    product.panel = panel_;
    product.output_pitch = plan_.pitch;
    for (int64_t column = 0; column < block.outputs; column += product.width) {
      product.width = panel_width<A>(block.outputs - column);
      const int64_t used = std::min(product.width, block.outputs - column);
      const int64_t channel = block.group * pass_.outputs + block.output + column;
      for (int64_t pixel = begin; pixel < end; ++pixel) {
        A* row = panel_ + (pixel - begin) * product.width;
        read_elements(pass_.dtype, plan_.p.output_grad, pixel * pass_.out_channels() + channel, 1,
                      used, row);
        std::fill(row + used, row + product.width, A(0));
      }
      for (int64_t segment = 0; segment < gather_.segments(phase); ++segment) {
        product.rows = gather_.table() + segment * gather_.pitch();
        product.output = sums + segment * product.depth * plan_.pitch + column;
        multiply(product);
      }
    }
  }

  const Plan<A>& plan_;
  const Pass& pass_;
  Gather<A> gather_;
  A *panel_, *sums_;
};

}  // namespace

template <class A>
void weight_grad_direct(Context& context, const WeightPass& p) {
  const Plan<A> plan(context, p);
  run_jobs<Worker<A>>(context, plan, plan.threads, plan.blocks * plan.parts);
  if (plan.parts == 1) return;
  context.parallel_for(plan.blocks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      A* total = plan.partial_sums + index * plan.parts * plan.block_size;
      for (int64_t part = 1; part < plan.parts; ++part) {
        for (int64_t i = 0; i < plan.block_size; ++i) total[i] += total[part * plan.block_size + i];
      }
      plan.write(plan.block(index), total);
    }
  });
}

template void weight_grad_direct<float>(Context&, const WeightPass&);
template void weight_grad_direct<double>(Context&, const WeightPass&);

}  // namespace torchragged::conv
