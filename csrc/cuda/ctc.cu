#include "common/ctc.h"
#include "cuda/device.cuh"

namespace torchragged {
namespace {

constexpr int kCtcThreads = 256, kCtcLanes = 32;

// The host cannot check the labels without waiting, so one that is out of range gives NaN.
template <class A>
TR_DEVICE A ctc_log_prob(const Ctc& p, int64_t row, int64_t label) {
  if (label < 0 || label >= p.classes) return A(NAN);
  return load_global(static_cast<const A*>(p.log_probs) + row * p.classes + label);
}

// A block fills one item's part of one table, step by step.
template <class A>
__global__ void __launch_bounds__(kCtcThreads, 2) ctc_tables_kernel(Ctc p, A* tables) {
  const CtcItem item = p.items[blockIdx.x];
  const bool reversed = blockIdx.y == 1;
  const int64_t states = item.states();
  const A never = -INFINITY;
  A* table = tables + (reversed ? p.table_size : 0) + item.table;
  for (int64_t step = 0; step < item.steps; ++step) {
    const int64_t row = item.first_row + (reversed ? item.steps - 1 - step : step);
    for (int64_t state = threadIdx.x; state < states; state += kCtcThreads) {
      A* own = table + step * states + state;
      A arriving = state < 2 ? A(0) : never;
      if (step > 0) {
        const A* before = own - states;
        arriving = log_of_sum(before[0], state > 0 ? before[-1] : never,
                              p.skips_to(item, state, reversed) ? before[-2] : never);
      }
      store_global(own, arriving + ctc_log_prob<A>(p, row, p.class_at(item, state, reversed)));
    }
    sync_block();
  }
  if (!reversed && threadIdx.x == 0) {
    store_global(static_cast<A*>(p.losses) + blockIdx.x, ctc_loss_of<A>(item, table));
  }
}

// A warp takes a row. Each class belongs to one lane, so its terms add up in a fixed order.
template <class A>
__global__ void __launch_bounds__(kCtcThreads, 2) ctc_gradient_kernel(Ctc p, const A* tables) {
  const int64_t row = (int64_t{blockIdx.x} * kCtcThreads + threadIdx.x) / kCtcLanes;
  const int64_t lane = threadIdx.x % kCtcLanes;
  if (row >= p.geometry.pixels) return;
  const int32_t index = p.geometry.find(static_cast<int32_t>(row));
  const CtcItem item = p.items[index];
  const int64_t step = row - item.first_row, states = item.states();
  const A loss = load_global(static_cast<const A*>(p.losses) + index);
  const A poison = 0 * loss;  // NaN where no path fits, as in torch.
  A* gradient = static_cast<A*>(p.gradient) + row * p.classes;
  for (int64_t c = lane; c < p.classes; c += kCtcLanes) {
    store_global(gradient + c,
                 step < item.steps ? exponential(ctc_log_prob<A>(p, row, c)) + poison : A(0));
  }
  if (step >= item.steps) return;
  const A* forward = tables + item.table + step * states;
  const A* last = tables + p.table_size + item.table + (item.steps - step) * states - 1;
  const auto share = [&](int64_t state, int64_t label) {
    const A onward = load_global(last - state) - ctc_log_prob<A>(p, row, label);
    return exponential(load_global(forward + state) + loss + onward);
  };
  A blanks = 0;
  for (int64_t state = 2 * lane; state < states; state += int64_t{2} * kCtcLanes) {
    blanks += share(state, p.blank);
  }
  for (int mask = kCtcLanes / 2; mask > 0; mask /= 2) blanks += shuffle_xor(blanks, mask);
  if (p.blank % kCtcLanes == lane) store_global(gradient + p.blank, gradient[p.blank] - blanks);
  for (int64_t state = 1; state < states; state += 2) {
    const int64_t label = p.class_at(item, state, false);
    if (label >= 0 && label < p.classes && label % kCtcLanes == lane) {
      store_global(gradient + label, gradient[label] - share(state, label));
    }
  }
}

template <class A>
void run_ctc(Context& context, const Ctc& p) {
  const int64_t table_count = p.gradient ? 2 : 1;
  A* tables = context.scratch<A>(table_count * p.table_size);
  launch<ctc_tables_kernel<A>>(context, {{p.geometry.count, table_count}, kCtcThreads}, p, tables);
  if (!p.gradient) return;
  const auto blocks = ceil_div<int64_t>(p.geometry.pixels, kCtcThreads / kCtcLanes);
  launch<ctc_gradient_kernel<A>>(context, {{blocks}, kCtcThreads}, p, tables);
}

}  // namespace

TR_KERNEL(Ctc) {
  if (p.dtype == Dtype::kFloat64) return run_ctc<double>(context, p);
  run_ctc<float>(context, p);
}

}  // namespace torchragged
