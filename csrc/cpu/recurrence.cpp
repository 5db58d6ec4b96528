// A thread takes a team of sequences through all their steps in one direction, so threads never
// wait for each other. A team's longest come first, and so those that still run are its first rows.
#include "common/recurrence.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/cells.h"
#include "cpu/few_rows.h"

namespace torchragged {
namespace {

constexpr int64_t kLargestTeam = 48;

struct Team {
  const RecurrentLayer* layer;
  int64_t direction, size;
  int32_t members[kLargestTeam];

  const Image& sequence(int64_t member) const { return layer->sequences.host[members[member]]; }
  int64_t steps() const { return sequence(0).pixels; }

  int64_t running(int64_t step) const {
    int64_t count = 0;
    while (count < size && sequence(count).pixels > step) ++count;
    return count;
  }

  // Among the parts of a tensor with a row for each step, and of a state.
  int64_t place(int64_t member, int64_t step) const {
    const Image& own = sequence(member);
    return (own.offset + (direction ? own.pixels - 1 - step : step)) * layer->directions +
           direction;
  }
  int64_t state(int64_t member) const {
    return direction * layer->sequences.count + members[member];
  }
};

// Calls body(team, workspace), where the workspace has `room` elements for each member.
template <class A, class Body>
void for_each_team(Context& context, const RecurrentLayer& layer, int64_t room, const Body& body) {
  const Geometry& sequences = layer.sequences;
  std::vector<int32_t> order(sequences.count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](int32_t k) { return sequences.host[k].pixels; });
  const int64_t count = sequences.count, threads = context.threads();
  const int64_t sharers = ceil_div(threads, layer.directions);
  const int64_t teams = std::min(ceil_div(count, kLargestTeam * sharers) * sharers, count);
  const int64_t tasks = teams * layer.directions, workers = std::min(threads, tasks);
  const int64_t share = room * ceil_div(count, teams);
  A* workspace = context.scratch<A>(workers * share);
  context.parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = tasks * begin / workers; task < tasks * end / workers; ++task) {
      Team team{.layer = &layer, .direction = task / teams, .size = 0, .members = {}};
      for (int64_t rank = task % teams; rank < count; rank += teams) {
        team.members[team.size++] = order[rank];
      }
      body(team, workspace + begin * share);
    }
  });
}

// A row for each member of a team, cut from its workspace.
template <class A>
struct Rows {
  A* data;
  int64_t pitch;

  Rows(A*& workspace, const Team& team, int64_t columns)
      : data(workspace), pitch(FewRowsProduct<A>::pitch_for(columns)) {
    workspace += team.size * pitch;
  }
  A* operator[](int64_t member) const { return data + member * pitch; }
};

// A [directions, rows, columns] weight, to multiply by it, or else by its transpose.
template <class A>
std::vector<FewRowsProduct<A>> laid_out(Context& context, const RecurrentLayer& layer,
                                        const void* weight, int64_t rows, int64_t columns,
                                        bool transposed) {
  std::vector<FewRowsProduct<A>> products(layer.directions);
  for (int64_t direction = 0; weight && direction < layer.directions; ++direction) {
    const A* own = static_cast<const A*>(weight) + direction * rows * columns;
    products[direction] = transposed ? FewRowsProduct<A>(context, own, columns, rows, 1, columns)
                                     : FewRowsProduct<A>(context, own, rows, columns, columns, 1);
  }
  return products;
}

template <class A>
int64_t room_for(std::initializer_list<int64_t> widths) {
  int64_t room = 0;
  for (const int64_t columns : widths) room += FewRowsProduct<A>::pitch_for(columns);
  return room;
}

template <class A>
const A* part(const void* tensor, int64_t index, int64_t width) {
  return static_cast<const A*>(tensor) + index * width;
}

template <class A>
A* part(void* tensor, int64_t index, int64_t width) {
  return static_cast<A*>(tensor) + index * width;
}

template <class A>
void recur(Context& context, const Recur& p) {
  const RecurrentLayer& layer = p.layer;
  const int64_t n = layer.hidden, width = layer.width, gates = layer.gates();
  const bool lstm = layer.cell == Cell::kLstm, projects = layer.projection != nullptr;
  const auto weights = laid_out<A>(context, layer, layer.weight, gates, width, true);
  const auto projections = laid_out<A>(context, layer, layer.projection, width, n, true);
  const int64_t room = room_for<A>({width, n, n, gates, layer.kept()});
  for_each_team<A>(context, layer, room, [&](const Team& team, A* workspace) {
    const Rows<A> h(workspace, team, width), c(workspace, team, n), unprojected(workspace, team, n);
    const Rows<A> products(workspace, team, gates), unwanted(workspace, team, layer.kept());
    for (int64_t k = 0; k < team.size; ++k) {
      std::copy_n(part<A>(p.first_h, team.state(k), width), width, h[k]);
      if (lstm) std::copy_n(part<A>(p.first_c, team.state(k), n), n, c[k]);
    }
    for (int64_t step = 0; step < team.steps(); ++step) {
      const int64_t running = team.running(step);
      weights[team.direction].multiply(h.data, h.pitch, running, products.data, step % 2);
      for (int64_t k = 0; k < running; ++k) {
        const int64_t place = team.place(k, step);
        const A* input = part<A>(p.inputs, place, gates);
        A* kept = p.kept ? part<A>(p.kept, place, layer.kept()) : unwanted[0];
        if (p.kept) std::copy_n(h[k], width, part<A>(p.previous_h, place, width));
        if (lstm) {
          lstm_step(n, input, products[k], c[k], projects ? unprojected[k] : h[k], kept);
        } else if (layer.cell == Cell::kGru) {
          gru_step(n, input, products[k], part<A>(p.candidate_bias, team.direction, n), h[k], kept);
        } else {
          elman_step(n, layer.cell == Cell::kRelu, input, products[k], h[k], kept);
        }
      }
      if (projects) {
        projections[team.direction].multiply(unprojected.data, unprojected.pitch, running, h.data,
                                             step % 2);
      }
      for (int64_t k = 0; k < running; ++k) {
        std::copy_n(h[k], width, part<A>(p.output, team.place(k, step), width));
      }
    }
    for (int64_t k = 0; k < team.size; ++k) {
      std::copy_n(h[k], width, part<A>(p.last_h, team.state(k), width));
      if (lstm) std::copy_n(c[k], n, part<A>(p.last_c, team.state(k), n));
    }
  });
}

template <class A>
void add(const A* terms, int64_t count, A* sums) {
  TR_APART for (int64_t j = 0; j < count; ++j) sums[j] += terms[j];
}

template <class A>
void recur_gradient(Context& context, const RecurGradient& p) {
  const RecurrentLayer& layer = p.layer;
  const int64_t n = layer.hidden, width = layer.width, gates = layer.gates();
  const bool lstm = layer.cell == Cell::kLstm, gru = layer.cell == Cell::kGru;
  const bool projects = layer.projection != nullptr;
  const auto weights = laid_out<A>(context, layer, layer.weight, gates, width, false);
  const auto projections = laid_out<A>(context, layer, layer.projection, width, n, false);
  const int64_t room = room_for<A>({width, width, n, n, n, gates});
  for_each_team<A>(context, layer, room, [&](const Team& team, A* workspace) {
    const Rows<A> h_grad(workspace, team, width), through_gates(workspace, team, width);
    const Rows<A> c_grad(workspace, team, n), unprojected_grad(workspace, team, n);
    const Rows<A> unwanted(workspace, team, n), gates_grad(workspace, team, gates);
    for (int64_t k = 0; k < team.size; ++k) {
      std::copy_n(part<A>(p.last_h_grad, team.state(k), width), width, h_grad[k]);
      if (lstm) std::copy_n(part<A>(p.last_c_grad, team.state(k), n), n, c_grad[k]);
    }
    for (int64_t step = team.steps(); step-- > 0;) {
      const int64_t running = team.running(step);
      for (int64_t k = 0; k < running; ++k) {
        const int64_t place = team.place(k, step);
        add(part<A>(p.output_grad, place, width), width, h_grad[k]);
        if (projects) std::copy_n(h_grad[k], width, part<A>(p.product_grad, place, width));
      }
      if (projects) {
        projections[team.direction].multiply(h_grad.data, h_grad.pitch, running,
                                             unprojected_grad.data, step % 2);
      }
      for (int64_t k = 0; k < running; ++k) {
        const int64_t place = team.place(k, step);
        const A* kept = part<A>(p.kept, place, layer.kept());
        A* input_grad = part<A>(p.inputs_grad, place, gates);
        if (lstm) {
          lstm_step_grad(n, kept, projects ? unprojected_grad[k] : h_grad[k], c_grad[k],
                         gates_grad[k], projects ? part<A>(p.unprojected, place, n) : unwanted[0]);
        } else if (gru) {
          gru_step_grad(n, kept, part<A>(p.previous_h, place, n), h_grad[k], input_grad,
                        gates_grad[k]);
        } else {
          elman_step_grad(n, layer.cell == Cell::kRelu, kept, h_grad[k], gates_grad[k]);
        }
        std::copy_n(gates_grad[k], gates, gru ? part<A>(p.product_grad, place, gates) : input_grad);
      }
      weights[team.direction].multiply(gates_grad.data, gates_grad.pitch, running,
                                       gru ? through_gates.data : h_grad.data, step % 2);
      for (int64_t k = 0; gru && k < running; ++k) add(through_gates[k], width, h_grad[k]);
    }
    for (int64_t k = 0; k < team.size; ++k) {
      std::copy_n(h_grad[k], width, part<A>(p.first_h_grad, team.state(k), width));
      if (lstm) std::copy_n(c_grad[k], n, part<A>(p.first_c_grad, team.state(k), n));
    }
  });
}

}  // namespace

TR_KERNEL(Recur) {
  if (p.layer.dtype == Dtype::kFloat64) return recur<double>(context, p);
  recur<float>(context, p);
}

TR_KERNEL(RecurGradient) {
  if (p.layer.dtype == Dtype::kFloat64) return recur_gradient<double>(context, p);
  recur_gradient<float>(context, p);
}

}  // namespace torchragged
