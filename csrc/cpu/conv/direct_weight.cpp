// The weight gradient as a matrix product that sums over output pixels.
#include "cpu/conv/depthwise.h"
#include "cpu/conv/gather.h"
#include "cpu/conv/pairs.h"
#include "cpu/conv/weights.h"

namespace torchragged::conv {
namespace {

constexpr int64_t kBlockBytes = int64_t{192} * 1024;
constexpr int64_t kChunkPixels = 192;

template <class A>
struct Plan {
  Plan(Context& context, const WeightPass& p)
      : p(p),
        depthwise(is_depthwise(p.pass)),
        pairs(!depthwise && takes_pairs(context, p.pass)),
        gathered(pairs ? in_pairs(p.pass) : p.pass) {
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
    compact = !streams && !pairs && pass.inputs % 128 == 0 && pass.outputs >= 128;
    chunk = std::min(compact ? kChunkPixels / 2 : kChunkPixels, pixels);
    parts = split_sum(pixels, 512, blocks.count(), threads);
  }

  const WeightPass& p;
  bool depthwise, pairs, streams, compact;
  Pass gathered;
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
        channels_(plan.blocks.groups.largest() * plan.blocks.inputs.largest()),
        gather_(plan.gathered, plan.chunk, channels_, plan.compact, arena),
        pair_pitch_(spaced<A>(gather_.taps_per_segment(pass_.phases[0]) * channels_)),
        pair_table_(arena.take<const A*>(
            plan.pairs ? gather_.segments(pass_.phases[0]) * gather_.pitch() : 0)),
        pairs_(arena.take<A>(plan.pairs ? gather_.segments(pass_.phases[0]) * gather_.pitch() / 2 *
                                              pair_pitch_
                                        : 0)),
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
      const int64_t together = plan_.pairs ? 2 : 1;
      const int64_t count =
          gather_.collect(pass_.phases[0], begin, std::min(begin + plan_.chunk, end),
                          (block.group * pass_.inputs + block.input) / together,
                          block.groups * block.inputs / together);
      const int64_t offset =
          begin * pass_.out_channels() + block.group * pass_.outputs + block.output;
      if (plan_.depthwise) {
        add_depthwise(block, offset, count, sums);
      } else if (plan_.pairs) {
        pair_inputs(block, count);
        pair_grads(block, offset, count);
        add_products(block, pair_table_, panels_, begin, ceil_div<int64_t>(count, 2), sums);
      } else {
        add_products(block, gather_.table(), pack_grads(block, offset, count), begin, count, sums);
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

  // The sum runs over pixels, so here each is paired with the next, or the last with zeros.
  void pair_inputs(const Block& block, int64_t count) {
    const Phase& phase = pass_.phases[0];
    const int64_t length = gather_.taps_per_segment(phase) * block.groups * block.inputs;
    A* target = pairs_;
    for (int64_t segment = 0; segment < gather_.segments(phase); ++segment) {
      const A* const* rows = gather_.table() + segment * gather_.pitch();
      for (int64_t row = 0; row < count; row += 2, target += pair_pitch_) {
        pair_elements(rows[row], rows[row + 1], length, target);
        pair_table_[segment * gather_.pitch() + row / 2] = target;
      }
    }
  }

  // A panel's unused columns are arbitrary, and reach only sums that are never written.
  void pair_grads(const Block& block, int64_t offset, int64_t count) {
    const int64_t channels = pass_.out_channels(), rows = ceil_div<int64_t>(count, 2);
    const BFloat16* first = static_cast<const BFloat16*>(plan_.p.output_grad) + offset;
    for (int64_t row = 0; row < rows; ++row, first += 2 * channels) {
      for_each_block_panel(block, [&](int64_t group, int64_t column, int64_t width) {
        const void* zeros = row_;
        pair_elements(first + column, 2 * row + 1 < count ? first + channels + column : zeros,
                      std::min(width, (group + 1) * block.outputs - column),
                      panels_ + column * rows + row * width);
      });
    }
  }

  void add_products(const Block& block, const A* const* table, const A* panels, int64_t begin,
                    int64_t count, A* sums) {
    const Phase& phase = pass_.phases[0];
    ColumnProduct<A> product{};
    product.count = count;
    product.depth = gather_.taps_per_segment(phase) * block.inputs;
    product.output_pitch = pitch_;
    product.pairs = plan_.pairs;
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
        product.rows = table + segment * gather_.pitch();
        product.output = sums + segment * product.depth * pitch_ + column;
        multiply(product);
      }
    });
  }

  const Plan<A>& plan_;
  const Pass& pass_;
  int64_t pitch_, channels_;
  Gather<A> gather_;
  int64_t pair_pitch_;
  const A** pair_table_;
  A *pairs_, *panels_, *row_, *sums_;
};

}  // namespace

template <class A>
void weight_grad_direct(Context& context, const WeightPass& p) {
  Plan<A> plan(context, p);
  context.note(plan.depthwise ? "depthwise" : plan.pairs ? "bfloat16 pairs" : "matrix product");
  const WeightSums<A> sums(context, p, plan.blocks, plan.parts.pieces());
  plan.sums = &sums;
  run_jobs<Worker<A>>(context, plan, plan.threads, sums.jobs());
  sums.finish(context);
}

template void weight_grad_direct<float>(Context&, const WeightPass&);
template void weight_grad_direct<double>(Context&, const WeightPass&);

}  // namespace torchragged::conv
