// The weight gradient as a matrix product that sums over output pixels.
#include "cpu/conv/depthwise.h"
#include "cpu/conv/gather.h"
#include "cpu/conv/weights.h"

namespace torchragged::conv {
namespace {

constexpr int64_t kBlockBytes = int64_t{192} * 1024;
constexpr int64_t kChunkPixels = 192;

template <class A>
struct Plan {
  Plan(Context& context, const WeightPass& p) : p(p), depthwise(is_depthwise(p.pass)) {
    const Pass& pass = p.pass;
    const int64_t pixels = pass.to.pixels, taps = pass.taps();
    const int64_t columns = depthwise ? pass.outputs : round_up(pass.outputs, kLanes<A>);
    threads = useful_threads(
        context, static_cast<double>(pixels + kRowUnit) * taps * pass.in_channels() * columns);
    const int64_t room = kBlockBytes / sizeof(A) / taps;
    const int64_t widest = depthwise ? 1024 : taps == 1 ? 256 : 128;
    // Neighbouring groups share cache lines and pages, so a block takes several where it can.
    // Its channels must be one run, so it then takes all of their inputs.
    const Split inputs = Split::by_size(
        pass.inputs, std::min<int64_t>(room / std::min(columns, widest), 512), 2 * kRowUnit);
    const bool whole_groups = columns == pass.outputs && inputs.pieces() == 1;
    const int64_t groups = whole_groups ? std::min(room / pass.inputs, widest) / columns : 1;
    blocks = {Split::by_size(pass.groups, groups, depthwise ? kLanes<A> : 1), inputs,
              Split::by_size(pass.outputs, widest, kPanelWidth<A>)};
    // A narrow 1x1 layer waits for memory; a wide one, for a cache that its long rows crowd.
    streams =
        taps == 1 && pass.from.pixels == pixels && blocks.count() <= 2 && !is_narrow(pass.dtype);
    compact = !streams && pass.inputs % 128 == 0 && pass.outputs >= 128;
    chunk = std::min(compact ? kChunkPixels / 2 : kChunkPixels, pixels);
    parts = split_sum(pixels, 512, blocks.count(), threads);
  }

  const WeightPass& p;
  bool depthwise, streams, compact;
  int64_t threads, chunk;
  Blocks blocks;
  Split parts;
  const WeightSums<A>* sums = nullptr;
};

template <class A>
class Worker {
 public:
  Worker(const Plan<A>& plan, Arena& arena)
      : plan_(plan),
        pass_(plan.p.pass),
        pitch_(plan.sums->pitch()),
        gather_(pass_, plan.chunk, plan.blocks.groups.largest() * plan.blocks.inputs.largest(),
                plan.compact, arena),
        panels_(arena.take<A>(plan.chunk * pitch_)),
        row_(arena.take<A>(pitch_)),
        sums_(arena.take<A>(plan.sums->private_size())) {}

  void start() {
    gather_.start();
    std::fill_n(row_, pitch_, A(0));
  }

  void run(int64_t job) {
    const Block block = plan_.sums->block(job);
    const int64_t part = plan_.sums->part(job), end = plan_.parts.end(part);
    A* sums = plan_.sums->begin(job, sums_);
    for (int64_t begin = plan_.parts.begin(part); begin < end; begin += plan_.chunk) {
      const int64_t count =
          gather_.collect(pass_.phases[0], begin, std::min(begin + plan_.chunk, end),
                          block.group * pass_.inputs + block.input, block.groups * block.inputs);
      const int64_t offset =
          begin * pass_.out_channels() + block.group * pass_.outputs + block.output;
      if (plan_.depthwise) {
        add_depthwise(block, offset, count, sums);
      } else {
        add_products(block, pack_grads(block, offset, count), begin, count, sums);
      }
    }
    plan_.sums->end(job, sums);
  }

 private:
  void add_depthwise(const Block& block, int64_t offset, int64_t count, A* sums) {
    DepthwiseGradProduct<A> product{.rows = gather_.table(),
                                    .count = count,
                                    .taps = pass_.taps(),
                                    .pitch = gather_.pitch(),
                                    .channels = block.groups * block.outputs,
                                    .group_size = pass_.inputs,
                                    .grads = panels_,
                                    .grad_pitch = pitch_,
                                    .output = sums,
                                    .output_pitch = pitch_};
    if (is_narrow(pass_.dtype)) {
      for (int64_t row = 0; row < count; ++row) {
        read_elements(pass_.dtype, plan_.p.output_grad, offset + row * pass_.out_channels(),
                      product.channels, panels_ + row * pitch_);
      }
    } else {
      product.grads = static_cast<const A*>(plan_.p.output_grad) + offset;
      product.grad_pitch = pass_.out_channels();
    }
    multiply(product);
  }

  // Calls body(group within the block, column within the block, width).
  template <class Body>
  static TR_HD void for_each_block_panel(const Block& block, const Body& body) {
    for (int64_t group = 0; group < block.groups; ++group) {
      for_each_panel<A>(block.outputs, [&](int64_t column, int64_t width, int64_t) {
        body(group, group * block.outputs + column, width);
      });
    }
  }

  const A* pack_grads(const Block& block, int64_t offset, int64_t count) {
    const int64_t channels = pass_.out_channels();
    const bool one_panel = block.outputs == channels && channels % kLanes<A> == 0 &&
                           channels <= int64_t{kMaxPanelVectors} * kLanes<A>;
    if (one_panel)
      return view_elements(pass_.dtype, plan_.p.output_grad, offset, count * channels, panels_);
    for (int64_t row = 0; row < count; ++row, offset += channels) {
      const A* grads = view_grads(plan_.p, offset, block.groups * block.outputs, row_);
      for_each_block_panel(block, [&](int64_t, int64_t column, int64_t width) {
        A* target = panels_ + column * count + row * width;
        TR_UNROLL for (int lane = 0; lane < kMaxPanelVectors * kLanes<A>; lane += kLanes<A>) {
          if (lane < width) store(target + lane, load(grads + column + lane));
        }
      });
    }
    return panels_;
  }

  void add_products(const Block& block, const A* panels, int64_t begin, int64_t count, A* sums) {
    const Phase& phase = pass_.phases[0];
    ColumnProduct<A> product{};
    product.count = count;
    product.depth = gather_.taps_per_segment(phase) * block.inputs;
    product.output_pitch = pitch_;
    Prefetch next_chunk;
    if (plan_.streams) {
      const int64_t tiles = block.groups *
                            std::max<int64_t>(block.inputs / tile_height(kPanelVectors), 1) *
                            ceil_div(block.outputs, kPanelWidth<A>);
      const auto stream = [&](const void* buffer, int64_t channels) {
        return Stream(static_cast<const A*>(buffer) + (begin + count) * channels,
                      ceil_div<int64_t>(channels * sizeof(A), tiles));
      };
      next_chunk = {stream(pass_.input, pass_.in_channels()),
                    stream(plan_.p.output_grad, pass_.out_channels())};
      product.prefetch = &next_chunk;
    }
    for_each_block_panel(block, [&](int64_t group, int64_t column, int64_t width) {
      product.row_offset = group * block.inputs;
      product.panel = panels + column * count;
      product.width = width;
      for (int64_t segment = 0; segment < gather_.segments(phase); ++segment) {
        product.rows = gather_.table() + segment * gather_.pitch();
        product.output = sums + segment * product.depth * pitch_ + column;
        multiply(product);
      }
    });
  }

  const Plan<A>& plan_;
  const Pass& pass_;
  int64_t pitch_;
  Gather<A> gather_;
  A *panels_, *row_, *sums_;
};

}  // namespace

template <class A>
void weight_grad_direct(Context& context, const WeightPass& p) {
  Plan<A> plan(context, p);
  context.note(plan.depthwise ? "depthwise" : "matrix product");
  const WeightSums<A> sums(context, p, plan.blocks, plan.parts.pieces());
  plan.sums = &sums;
  run_jobs<Worker<A>>(context, plan, plan.threads, sums.jobs());
  sums.finish(context);
}

template void weight_grad_direct<float>(Context&, const WeightPass&);
template void weight_grad_direct<double>(Context&, const WeightPass&);

}  // namespace torchragged::conv
