// The three passes on the planes of patch.h.
#include <cmath>

#include "cpu/conv/output.h"
#include "cpu/conv/patch.h"

namespace torchragged::conv {
namespace planes {
namespace {

// Calls body(offset in the weight) in the order [output][tap z][input][tap x][tap y].
template <class Body>
void for_each_weight(const Pass& pass, const Phase& phase, const Body& body) {
  for (int64_t output = 0; output < pass.out_channels(); ++output) {
    const int64_t filter =
        output / pass.outputs * pass.weight_group + output % pass.outputs * pass.weight_out;
    for (int64_t z = 0; z < phase.z.taps; ++z) {
      for (int64_t input = 0; input < pass.inputs; ++input) {
        for (int64_t x = 0; x < phase.x.taps; ++x) {
          for (int64_t y = 0; y < phase.y.taps; ++y)
            body(filter + input * pass.weight_in + phase.weight_offset(z, y, x));
        }
      }
    }
  }
}

// Where each column of a group's window starts, in that order.
std::vector<int64_t> window_columns(const Layout& layout, const Phase& phase) {
  std::vector<int64_t> offsets;
  for (int64_t z = 0; z < phase.z.taps; ++z) {
    for (int64_t input = 0; input < layout.pass.inputs; ++input) {
      for (int64_t x = 0; x < phase.x.taps; ++x)
        offsets.push_back(layout.input_offset(phase, z, input, x));
    }
  }
  return offsets;
}

struct Filter {
  std::vector<int64_t> columns;
  std::vector<float> weights;
};

struct Plan {
  const Layout& layout;
  std::vector<Filter> filters;  // For each phase.
};

// The sums are `step` apart, and so are the taps, so each input is loaded once for all of them.
template <int kTaps>
TR_HD void add_taps(Floats (&sums)[kTileRows], const float* input, int64_t step,
                    const float* weights) {
  Floats taps[kTaps];
  TR_UNROLL for (int tap = 0; tap < kTaps; ++tap) taps[tap] = weights[tap] - Floats{};
  TR_UNROLL for (int row = 0; row < kTileRows + kTaps - 1; ++row, input += step) {
    const Floats value = load(input);
    TR_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      if (row >= tap && row - tap < kTileRows) sums[row - tap] += value * taps[tap];
    }
  }
}

struct Tile {
  const std::vector<int64_t>& columns;
  const float* weights;
  float bias;
  int64_t taps, tap_step;
  int64_t step, output_step;  // Between its vectors, which lie below or beside each other.

  void run(const float* input, float* output) const {
    Floats sums[kTileRows];
    TR_UNROLL for (int row = 0; row < kTileRows; ++row) sums[row] = bias - Floats{};
    const float* weight = weights;
    for (const int64_t column : columns) {
      const float* source = input + column;
      int64_t left = taps;
      const auto take = [&]<int kTaps>() __attribute__((always_inline)) {
        for (; left >= kTaps; left -= kTaps, weight += kTaps, source += kTaps * tap_step)
          add_taps<kTaps>(sums, source, step, weight);
      };
      if (step == tap_step) {
        take.template operator()<4>();
        take.template operator()<3>();
      }
      take.template operator()<1>();
    }
    TR_UNROLL for (int row = 0; row < kTileRows; ++row)
        store(output + row * output_step, sums[row]);
  }
};

class Worker {
 public:
  Worker(const Plan& plan, Arena& arena)
      : plan_(plan),
        layout_(plan.layout),
        pass_(layout_.pass),
        inputs_(arena.take<float>(layout_.input_size())),
        outputs_(arena.take<float>(layout_.group_run * pass_.outputs * kOutputPlane)) {}

  void start() { std::fill_n(inputs_, layout_.input_size(), 0.f); }

  void run(int64_t part) {
    for (size_t index = 0; index < pass_.phases.size(); ++index) {
      const Phase& phase = pass_.phases[index];
      layout_.for_each_patch(part, phase, [&](const Patch& patch) {
        for (int64_t group = 0; group < pass_.groups; group += layout_.group_run)
          run_groups(phase, plan_.filters[index], patch, group);
        for (int64_t row = 0; row < patch.rows; ++row)
          finish_pixels(pass_, layout_.output_pixel(phase, patch, row), patch.columns);
      });
    }
  }

 private:
  void run_groups(const Phase& phase, const Filter& filter, const Patch& patch, int64_t group) {
    const int64_t groups = std::min(layout_.group_run, pass_.groups - group);
    const int64_t first = group * pass_.outputs, count = groups * pass_.outputs;
    const int64_t row_step = phase.y.stride * layout_.pitch;
    const bool low = patch.rows * round_up(patch.columns, kTileRows * kWidth) <
                     round_up(patch.rows, kTileRows) * round_up(patch.columns, kWidth) / 2;
    const int64_t rows = low ? 1 : kTileRows, columns = low ? kTileRows * kWidth : kWidth;
    layout_.read_input(phase, patch, group, groups, inputs_);
    for (int64_t c = 0; c < count; ++c) {
      const Tile tile{.columns = filter.columns,
                      .weights = filter.weights.data() + (first + c) * phase.taps() * pass_.inputs,
                      .bias = pass_.bias ? static_cast<const float*>(pass_.bias)[first + c] : 0,
                      .taps = phase.y.taps,
                      .tap_step = phase.y.dilation * layout_.pitch,
                      .step = low ? kWidth : row_step,
                      .output_step = low ? kWidth : kOutputPitch};
      const float* input = inputs_ + c / pass_.outputs * pass_.inputs * layout_.plane;
      for (int64_t y = 0; y < patch.rows; y += rows) {
        for (int64_t x = 0; x < patch.columns; x += columns)
          tile.run(input + y * row_step + x, outputs_ + c * kOutputPlane + y * kOutputPitch + x);
      }
    }
    const int64_t channels = pass_.out_channels();
    for (int64_t row = 0; row < patch.rows; ++row) {
      float* target =
          static_cast<float*>(pass_.output) + layout_.output_pixel(phase, patch, row) * channels;
      from_planes(outputs_ + row * kOutputPitch, kOutputPlane, patch.columns, count, target + first,
                  phase.x.step * channels);
    }
  }

  const Plan& plan_;
  const Layout& layout_;
  const Pass& pass_;
  float *inputs_, *outputs_;
};

constexpr int kGradVectors = 2;  // At a time, so that no sum waits for the one before it.

struct GradPlan {
  const Layout& layout;
  const float* output_grad;
  std::vector<int64_t> columns;
  int64_t size;
  double* sums;  // For each part, in the order of `for_each_weight`.
};

class GradWorker {
 public:
  GradWorker(const GradPlan& plan, Arena& arena)
      : plan_(plan),
        layout_(plan.layout),
        pass_(layout_.pass),
        phase_(pass_.phases[0]),
        inputs_(arena.take<float>(layout_.input_size())),
        grads_(arena.take<float>(layout_.group_run * pass_.outputs * kOutputPlane)) {}

  void start() { std::fill_n(inputs_, layout_.input_size(), 0.f); }

  void run(int64_t part) {
    std::fill_n(plan_.sums + part * plan_.size, plan_.size, 0.0);
    layout_.for_each_patch(part, phase_, [&](const Patch& patch) {
      double* sums = plan_.sums + part * plan_.size;
      for (int64_t group = 0; group < pass_.groups; group += layout_.group_run) {
        const int64_t groups = std::min(layout_.group_run, pass_.groups - group);
        layout_.read_input(phase_, patch, group, groups, inputs_);
        read_grads(patch, group * pass_.outputs, groups * pass_.outputs);
        for (int64_t c = 0; c < groups * pass_.outputs; ++c) {
          const float* input = inputs_ + c / pass_.outputs * pass_.inputs * layout_.plane;
          for (const int64_t column : plan_.columns) {
            add_taps<4>(patch, input + column, grads_ + c * kOutputPlane, phase_.y.taps, sums);
            sums += phase_.y.taps;
          }
        }
      }
    });
  }

 private:
  void read_grads(const Patch& patch, int64_t first, int64_t count) {
    const int64_t channels = pass_.out_channels();
    for (int64_t row = 0; row < patch.rows; ++row) {
      float* target = grads_ + row * kOutputPitch;
      to_planes(plan_.output_grad + layout_.output_pixel(phase_, patch, row) * channels + first,
                channels, patch.columns, count, plan_.output_grad + pass_.to.pixels * channels,
                target, kOutputPlane);
      for (int64_t x = patch.columns; x < round_up(patch.columns, int64_t{kGradVectors} * kWidth);
           x += kWidth) {
        for (int64_t c = 0; c < count; ++c) store(target + c * kOutputPlane + x, Floats{});
      }
    }
  }

  template <int kTaps>
  void add_taps(const Patch& patch, const float* input, const float* grads, int64_t left,
                double* totals) const {
    const int64_t tap_step = phase_.y.dilation * layout_.pitch;
    for (; left >= kTaps; left -= kTaps, input += kTaps * tap_step, totals += kTaps) {
      Floats sums[kTaps][kGradVectors] = {};
      for (int64_t row = 0; row < patch.rows; ++row) {
        const float* line = input + row * phase_.y.stride * layout_.pitch;
        for (int64_t x = 0; x < patch.columns;) {
          TR_UNROLL for (int v = 0; v < kGradVectors; ++v, x += kWidth) {
            const Floats grad = load(grads + row * kOutputPitch + x);
            TR_UNROLL for (int tap = 0; tap < kTaps; ++tap) sums[tap][v] +=
                grad * load(line + tap * tap_step + x);
          }
        }
      }
      TR_UNROLL for (int tap = 0; tap < kTaps; ++tap) totals[tap] +=
          sum_lanes<float>(sums[tap][0] + sums[tap][1]);
    }
    if constexpr (kTaps > 1) add_taps<kTaps == 4 ? 3 : 1>(patch, input, grads, left, totals);
  }

  const GradPlan& plan_;
  const Layout& layout_;
  const Pass& pass_;
  const Phase& phase_;
  float *inputs_, *grads_;
};

}  // namespace
}  // namespace planes

bool convolve_planes(Context& context, const Pass& pass) {
  using namespace planes;
  if (!Layout::pays(context, pass, false)) return false;
  const Layout layout(context, pass);
  Plan plan{layout, {}};
  for (const Phase& phase : pass.phases) {
    Filter& filter = plan.filters.emplace_back();
    filter.columns = window_columns(layout, phase);
    for_each_weight(pass, phase, [&](int64_t offset) {
      filter.weights.push_back(static_cast<const float*>(pass.weight)[offset]);
    });
  }
  run_jobs<Worker>(context, plan, layout.threads, layout.parts.pieces());
  return true;
}

bool weight_grad_planes(Context& context, const WeightPass& p) {
  using namespace planes;
  const Pass& pass = p.pass;
  if (!Layout::pays(context, pass, true)) return false;
  const Layout layout(context, pass);
  const int64_t size = pass.out_channels() * pass.inputs * pass.taps(),
                parts = layout.parts.pieces();
  const GradPlan plan{layout, static_cast<const float*>(p.output_grad),
                      window_columns(layout, pass.phases[0]), size,
                      context.scratch<double>(parts * size)};
  run_jobs<GradWorker>(context, plan, layout.threads, parts);
  bool finite = true;
  const double* sums = plan.sums;
  for_each_weight(pass, pass.phases[0], [&](int64_t offset) {
    double total = 0;
    for (int64_t part = 0; part < parts; ++part) total += sums[part * size];
    ++sums;
    finite &= std::isfinite(total);
    static_cast<float*>(p.weight_grad)[offset] = static_cast<float>(total);
  });
  return finite;  // The zeros past a patch's end turn an infinite input into a NaN.
}

}  // namespace torchragged::conv
