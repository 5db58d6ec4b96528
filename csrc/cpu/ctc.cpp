#include "common/ctc.h"

#include <algorithm>
#include <atomic>

namespace torchragged {
namespace {

// What one thread needs for its item. Each array has an entry for each state.
template <class A>
struct Workspace {
  A *forward, *reversed;  // The tables.
  A *barriers, *terms;
  int64_t* classes;
};

template <class A>
void fill_table(const Ctc& p, const CtcItem& item, bool reversed, const Workspace<A>& space) {
  constexpr A kNever = -INFINITY;
  const int64_t states = item.states();
  A* barriers = space.barriers;
  for (int64_t state = 0; state < states; ++state) {
    space.classes[state] = p.class_at(item, state, reversed);
    barriers[state] = p.skips_to(item, state, reversed) ? 0 : kNever;
  }
  for (int64_t step = 0; step < item.steps; ++step) {
    const int64_t row = item.first_row + (reversed ? item.steps - 1 - step : step);
    const A* log_probs = static_cast<const A*>(p.log_probs) + row * p.classes;
    A* now = (reversed ? space.reversed : space.forward) + step * states;
    for (int64_t state = 0; state < states; ++state) now[state] = log_probs[space.classes[state]];
    if (step == 0) {
      std::fill(now + std::min<int64_t>(states, 2), now + states, kNever);
      continue;
    }
    const A* before = now - states;
    now[0] += before[0];
    if (states > 1) now[1] += log_of_sum(before[1], before[0], kNever);
    for (int64_t state = 2; state < states; ++state) {
      now[state] +=
          log_of_sum(before[state], before[state - 1], before[state - 2] + barriers[state]);
    }
  }
}

// `space.classes` are in their own order.
template <class A>
void fill_gradient(const Ctc& p, const CtcItem& item, A loss, const Workspace<A>& space) {
  const int64_t states = item.states(), classes = p.classes;
  A* terms = space.terms;
  for (int64_t step = 0; step < item.steps; ++step) {
    const A* log_probs = static_cast<const A*>(p.log_probs) + (item.first_row + step) * classes;
    A* gradient = static_cast<A*>(p.gradient) + (item.first_row + step) * classes;
    const A poison = 0 * loss;  // NaN where no path fits, as in torch.
    for (int64_t c = 0; c < classes; ++c) gradient[c] = exponential(log_probs[c]) + poison;
    const A* forward = space.forward + step * states;
    const A* last = space.reversed + (item.steps - step) * states - 1;
    for (int64_t s = 0; s < states; ++s) terms[s] = last[-s] - log_probs[space.classes[s]];
    for (int64_t s = 0; s < states; ++s) terms[s] = exponential(forward[s] + loss + terms[s]);
    for (int64_t s = 0; s < states; ++s) gradient[space.classes[s]] -= terms[s];
  }
}

template <class A>
void ctc(Context& context, const Ctc& p) {
  const int64_t count = p.geometry.count, workers = std::min<int64_t>(context.threads(), count);
  int64_t table = 0, states = 0;
  for (int64_t index = 0; index < count; ++index) {
    table = std::max(table, p.items[index].steps * p.items[index].states());
    states = std::max(states, p.items[index].states());
  }
  const int64_t room = 2 * states + (p.gradient ? 2 : 1) * table;
  A* numbers = context.scratch<A>(workers * room);
  auto* classes = context.scratch<int64_t>(workers * states);
  std::atomic<int64_t> next = 0;
  context.parallel_for(workers, 1, [&](int64_t worker, int64_t /*end*/) {
    A* own = numbers + worker * room;
    const Workspace<A> space{.forward = own + 2 * states,
                             .reversed = own + 2 * states + table,
                             .barriers = own,
                             .terms = own + states,
                             .classes = classes + worker * states};
    for (int64_t index = next++; index < count; index = next++) {
      const CtcItem& item = p.items[index];
      if (p.gradient) fill_table(p, item, true, space);
      fill_table(p, item, false, space);
      const A loss = static_cast<A*>(p.losses)[index] = ctc_loss_of(item, space.forward);
      if (!p.gradient) continue;
      fill_gradient(p, item, loss, space);
      std::fill_n(static_cast<A*>(p.gradient) + (item.first_row + item.steps) * p.classes,
                  (p.geometry.host[index].pixels - item.steps) * p.classes, A(0));
    }
  });
}

}  // namespace

TR_KERNEL(Ctc) {
  if (p.dtype == Dtype::kFloat64) return ctc<double>(context, p);
  ctc<float>(context, p);
}

}  // namespace torchragged
