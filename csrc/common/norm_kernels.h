// The kernels of norm.h. Each back end compiles them once, after its loops for columns.h and its
// own `dispatch_activation` and `best_order`. kFewLaunches says whether each loop is a launch.
//
// Forward and backward both reduce the columns, turn each group's totals into constants per image
// and channel, and map the elements with those.
#pragma once

#include <cmath>

#include "common/norm.h"

namespace torchragged {

// With d = x - center, the output is activate(d * scale + shift). The input's gradient is
// d * slope + offset, plus scale times the gradient before the activation.
enum NormTable : int { kScale, kShift, kCenter, kSlope, kOffset };

// kFixed is the activation if the loops are compiled for one, and else kCount.
template <class A, Activation kFixed>
struct NormFormula {
  using Wide = A;
  static constexpr Other kOther = Other::kNone;
  static constexpr int kTables = kCenter + 1;
  Activation chosen;

  TR_HD Activation activation() const { return kFixed == Activation::kCount ? chosen : kFixed; }
  TR_HD static A distance(const Element<A>& e) { return e.x - e.constants[kCenter]; }
  TR_HD static A linear(const Element<A>& e) {
    return distance(e) * e.constants[kScale] + e.constants[kShift];
  }
  TR_HD A linear_grad(const Element<A>& e) const {
    return activation_grad(e.other, linear(e), activation());
  }
  TR_HD A operator()(const Element<A>& e) const { return activate(linear(e), activation()); }
};

template <class A, Activation kFixed>
struct NormGradFormula : NormFormula<A, kFixed> {
  static constexpr Other kOther = Other::kLikeX;
  static constexpr int kTables = kOffset + 1;

  TR_HD A operator()(const Element<A>& e) const {
    return this->linear_grad(e) * e.constants[kScale] +
           (this->distance(e) * e.constants[kSlope] + e.constants[kOffset]);
  }
};

// A layer, and the tables that are being filled in for it.
template <class A>
struct NormTables {
  NormLayer layer;
  int32_t group_size;
  A* tables[kMaxTables] = {};

  NormTables(Context& context, const NormLayer& given, int count)
      : layer(given), group_size(given.columns.channels / given.groups) {
    layer.columns.table_order = best_order(layer.columns.dtype, layer.columns.channels);
    const int64_t pitch = ceil_div<int64_t>(layer.columns.cells(), 16) * 16;
    A* memory = context.scratch<A>(count * pitch);
    for (int table = 0; table < count; ++table) {
      layer.columns.tables[table] = tables[table] = memory + table * pitch;
    }
  }

  TR_HD int64_t statistic(int32_t image, int32_t group) const {
    return int64_t{image} * layer.groups + group;
  }
  TR_HD double weight(int32_t channel) const {
    return layer.weight ? static_cast<const A*>(layer.weight)[channel] : A(1);
  }
  TR_HD double inverse_spread(double variance) const { return 1 / sqrt(variance + layer.eps); }
  // What rounding the mean to a center leaves out.
  TR_HD static double remainder(double mean) { return mean - static_cast<A>(mean); }

  TR_HD void set_forward(int32_t image, int32_t group, double mean, double variance) const {
    const double inverse = inverse_spread(variance);
    for (int32_t channel = group * group_size; channel < (group + 1) * group_size; ++channel) {
      const int64_t cell = layer.columns.table_cell(image, channel);
      const double scale = weight(channel) * inverse;
      const double bias = layer.bias ? static_cast<const A*>(layer.bias)[channel] : A(0);
      tables[kScale][cell] = static_cast<A>(scale);
      tables[kShift][cell] = static_cast<A>(bias - remainder(mean) * scale);
      tables[kCenter][cell] = static_cast<A>(mean);
    }
  }
};

TR_HD void blend_in(const RunningAverages& running, int32_t channel, double mean, double variance) {
  const auto blend = [&](void* averages, int64_t index, double value) {
    const double old = load_any(averages, running.dtype, index);
    store_any(averages, running.dtype, index,
              (1 - running.momentum) * old + running.momentum * value);
  };
  blend(running.mean, channel * running.mean_stride, mean);
  blend(running.variance, channel * running.variance_stride, variance * running.unbiasing);
}

// As a task, it merges a group's channels. A group of one channel needs no such step.
template <class A>
struct NormStatistics : Welford<A> {
  NormTables<A> norm;
  double *mean, *variance;
  Total* channel_moments;
  RunningAverages running;

  TR_HD void set(int32_t image, int32_t group, Total moments) const {
    mean[norm.statistic(image, group)] = moments.first;
    variance[norm.statistic(image, group)] = moments.second;
    norm.set_forward(image, group, moments.first, moments.second);
    if (running.mean) blend_in(running, group, moments.first, moments.second);
  }

  TR_HD void finish(const Columns& columns, int32_t image, int32_t channel, Total total) const {
    const Total moments = Welford<A>::moments(columns, image, channel, total);
    if (norm.group_size == 1) return set(image, channel, moments);
    channel_moments[columns.cell(image, channel)] = moments;
  }

  TR_HD void operator()(int32_t image, int32_t group) const {
    const Total* channels = channel_moments + norm.statistic(image, group) * norm.group_size;
    const double share = 1.0 / norm.group_size;
    double center = 0, squares = 0;
    for (int32_t index = 0; index < norm.group_size; ++index) center += channels[index].first;
    center *= share;
    for (int32_t index = 0; index < norm.group_size; ++index) {
      const double distance = channels[index].first - center;
      squares += channels[index].second + distance * distance;
    }
    set(image, group, {center, squares * share});
  }
};

template <class A>
struct NormGradients {
  NormTables<A> norm;
  const double *mean, *variance;
  A *weight_grad, *bias_grad;

  // Turns the group's raw sums into gradients, and sets its slope and offset.
  TR_HD void operator()(int32_t image, int32_t group) const {
    const int64_t statistic = norm.statistic(image, group), first = statistic * norm.group_size;
    const double inverse = norm.inverse_spread(variance[statistic]);
    const double remainder = norm.remainder(mean[statistic]);
    double along = 0, level = 0;
    for (int32_t index = 0; index < norm.group_size; ++index) {
      const double weight = norm.weight(group * norm.group_size + index);
      const double sum = bias_grad[first + index];
      const double product = (weight_grad[first + index] - remainder * sum) * inverse;
      weight_grad[first + index] = static_cast<A>(product);
      along += weight * product;
      level += weight * sum;
    }
    const double pixels = norm.layer.columns.geometry.images[image].pixels;
    const double factor = -inverse / (pixels * norm.group_size), slope = factor * inverse * along;
    for (int32_t index = 0; index < norm.group_size; ++index) {
      const int64_t cell = norm.layer.columns.table_cell(image, group * norm.group_size + index);
      norm.tables[kSlope][cell] = static_cast<A>(slope);
      norm.tables[kOffset][cell] = static_cast<A>(factor * level - slope * remainder);
    }
  }
};

template <class A>
struct RestoreTables {
  NormGradients<A> saved;

  TR_HD void operator()(int32_t image, int32_t group) const {
    const int64_t statistic = saved.norm.statistic(image, group);
    saved.norm.set_forward(image, group, saved.mean[statistic], saved.variance[statistic]);
  }
};

template <class A, Activation kFixed>
struct NormGradReducer : Summing<A> {
  static constexpr Other kOther = Other::kLikeX;
  static constexpr int kTables = kCenter + 1;
  NormFormula<A, kFixed> formula;
  NormGradients<A> gradients;

  TR_HD void add(Pair<A>& run, const Element<A>& element, Step<A> /*step*/) const {
    const A grad = formula.linear_grad(element);
    run.first += grad;
    run.second += grad * formula.distance(element);
  }

  TR_HD void finish(const Columns& columns, int32_t image, int32_t channel, Total total) const {
    gradients.bias_grad[columns.cell(image, channel)] = static_cast<A>(total.first);
    gradients.weight_grad[columns.cell(image, channel)] = static_cast<A>(total.second);
    if (gradients.norm.group_size == 1) gradients(image, channel);
  }
};

// Without an activation the sums need only the center, so the tables can wait until the end.
template <class A>
struct LinearGradReducer : NormGradReducer<A, Activation::kNone> {
  static constexpr int kTables = 1;

  TR_HD A constant(int32_t image, int32_t channel) const {
    const NormTables<A>& norm = this->gradients.norm;
    const int32_t group = norm.group_size == 1 ? channel : channel / norm.group_size;
    return static_cast<A>(this->gradients.mean[norm.statistic(image, group)]);
  }

  TR_HD void add(Pair<A>& run, const Element<A>& element, Step<A> /*step*/) const {
    run.first += element.other;
    run.second += element.other * (element.x - element.constants[0]);
  }

  TR_HD void finish(const Columns& columns, int32_t image, int32_t channel, Total total) const {
    NormGradReducer<A, Activation::kNone>::finish(columns, image, channel, total);
    const int32_t size = this->gradients.norm.group_size;
    if (channel % size == 0) RestoreTables<A>{this->gradients}(image, channel / size);
  }
};

struct RunningStatsTask {
  RunningStats p;

  TR_HD void operator()(int32_t /*image*/, int32_t channel) const {
    blend_in(p.running, channel, p.mean[channel], p.variance[channel]);
  }
};

template <class A>
void norm_forward(Context& context, const NormForward& p) {
  const NormTables<A> norm(context, p.layer, kCenter + 1);
  const Columns& columns = norm.layer.columns;
  Total* moments = norm.group_size > 1 ? context.scratch<Total>(columns.cells()) : nullptr;
  const NormStatistics<A> statistics{{}, norm, p.mean, p.variance, moments, p.running};
  reduce_columns(context, columns, statistics);
  if (moments) for_each_item(context, columns.geometry.count, p.layer.groups, statistics);
  dispatch_activation<A>(p.layer.activation, [&](auto fixed) {
    const NormFormula<A, decltype(fixed)::value> formula{p.layer.activation};
    map_columns(context, columns, formula, p.output);
  });
}

template <class A>
void norm_backward(Context& context, const NormBackward& p) {
  const NormGradients<A> gradients{NormTables<A>(context, p.layer, kOffset + 1), p.mean, p.variance,
                                   static_cast<A*>(p.weight_grad), static_cast<A*>(p.bias_grad)};
  const Columns& columns = gradients.norm.layer.columns;
  const int32_t images = columns.geometry.count;
  dispatch_activation<A>(p.layer.activation, [&](auto fixed) {
    constexpr Activation kFixed = decltype(fixed)::value;
    const NormGradFormula<A, kFixed> formula{{p.layer.activation}};
    const NormGradReducer<A, kFixed> reducer{{}, formula, gradients};
    if constexpr (kFewLaunches && kFixed == Activation::kNone) {
      reduce_columns(context, columns, LinearGradReducer<A>{reducer});
    } else {
      for_each_item(context, images, p.layer.groups, RestoreTables<A>{gradients});
      reduce_columns(context, columns, reducer);
    }
    if (gradients.norm.group_size > 1) for_each_item(context, images, p.layer.groups, gradients);
    if (p.input_grad) map_columns(context, columns, formula, p.input_grad);
  });
}

TR_KERNEL(NormForward) {
  dispatch_wide(p.layer.columns.dtype, [&]<class A>(A) { norm_forward<A>(context, p); });
}

TR_KERNEL(NormBackward) {
  dispatch_wide(p.layer.columns.dtype, [&]<class A>(A) { norm_backward<A>(context, p); });
}

TR_KERNEL(RunningStats) { for_each_item(context, 1, p.channels, RunningStatsTask{p}); }

}  // namespace torchragged
