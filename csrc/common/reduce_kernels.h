// The kernels of reduce.h but ImageExpand. Each back end compiles them once, after its loops for
// columns.h, which say by kLongRuns whether a plain float32 sum of one run would lose digits.
#pragma once

#include <cmath>

#include "common/reduce.h"

namespace torchragged {

template <class A, Other kFactor>
struct SumReducer : Summing<A> {
  static constexpr Other kOther = kFactor;
  bool average;
  void* sum;

  TR_HD void add(Pair<A>& run, const Element<A>& element, Step<A> /*step*/) const {
    const A term = kOther == Other::kNone ? element.x : element.x * element.other;
    const A rounded = run.first + term;
    // `second` collects what the additions round away.
    if constexpr (kLongRuns && sizeof(A) == 4) run.second += term - (rounded - run.first);
    run.first = rounded;
  }

  TR_HD void finish(const Columns& columns, int32_t image, int32_t channel, Total total) const {
    const int64_t cell = columns.cell(image, channel);
    if (kLongRuns && std::isfinite(total.second)) total.first += total.second;
    if (average) {
      store_any(sum, columns.dtype, cell, total.first / columns.geometry.images[image].pixels);
    } else {
      static_cast<A*>(sum)[cell] = static_cast<A>(total.first);
    }
  }
};

template <class A>
struct MaskedReducer : Summing<A> {
  static constexpr Other kOther = Other::kWide;
  A *sum, *weight;

  TR_HD void add(Pair<A>& run, const Element<A>& element, Step<A> /*step*/) const {
    run.first += (element.other == 0 ? A(0) : element.x) * element.other;
    run.second += element.other;
  }

  TR_HD void finish(const Columns& columns, int32_t image, int32_t channel, Total total) const {
    sum[columns.cell(image, channel)] = static_cast<A>(total.first);
    weight[columns.cell(image, channel)] = static_cast<A>(total.second);
  }
};

template <class A>
struct MomentsReducer : Welford<A> {
  double *mean, *variance;

  TR_HD void finish(const Columns& columns, int32_t image, int32_t channel, Total total) const {
    const bool empty = columns.geometry.images[image].pixels == 0;
    const Total moments =
        empty ? Total{NAN, NAN} : Welford<A>::moments(columns, image, channel, total);
    mean[columns.cell(image, channel)] = moments.first;
    variance[columns.cell(image, channel)] = moments.second;
  }
};

// A pair is a value and its row. A column of nothing but -inf keeps the initial row, 0.
template <class A>
struct MaxReducer : Summing<A> {
  static constexpr double kInitial = -HUGE_VAL;
  bool last_nan;
  void* values;
  int64_t* indices;

  template <class Number>
  TR_HD static bool beats(Number value, Number best) {
    return !(value <= best) & !std::isnan(best);
  }

  TR_HD void add(Pair<A>& run, const Element<A>& element, Step<A> step) const {
    // With `?:` GCC makes branches of this, and does not vectorise it.
    using Word = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
    const Word better = -Word{beats(element.x, run.first)};
    const auto choose = [better](A fresh, A old) {
      return bit_cast<A>((bit_cast<Word>(fresh) & better) | (bit_cast<Word>(old) & ~better));
    };
    run = {choose(element.x, run.first), choose(step.row, run.second)};
  }

  TR_HD static Total total(Pair<A> run, int32_t /*count*/, int32_t chunk_start) {
    return {run.first, static_cast<double>(run.second) + chunk_start};
  }

  TR_HD static Total merge(Total a, Total b) {
    return beats(b.first, a.first) || (!beats(a.first, b.first) && b.second < a.second) ? b : a;
  }

  TR_HD void finish(const Columns& columns, int32_t image, int32_t channel, Total total) const {
    store_any(values, columns.dtype, columns.cell(image, channel), total.first);
    auto row = static_cast<int32_t>(total.second);
    if (last_nan && std::isnan(total.first)) {  // Too rare to slow the main loop for.
      const Image& where = columns.geometry.images[image];
      const auto at = [&](int32_t own) {
        return load_any(columns.x, columns.dtype, columns.cell(where.offset + own, channel));
      };
      const int32_t first = row;
      for (row = where.pixels - 1; row > first && !std::isnan(at(row));) --row;
    }
    indices[columns.cell(image, channel)] = row;
  }
};

template <class A>
struct AffineFormula {
  using Wide = A;
  static constexpr Other kOther = Other::kNone;
  static constexpr int kTables = 2;

  TR_HD A operator()(const Element<A>& element) const {
    return element.x * element.constants[0] + element.constants[1];
  }
};

struct DivideTask {
  DivideByPixels p;

  TR_HD void operator()(int32_t image, int32_t channel) const {
    const int64_t cell = p.columns.cell(image, channel);
    const double value = load_any(p.columns.x, p.columns.dtype, cell);
    store_any(p.output, p.columns.dtype, cell, value / p.columns.geometry.images[image].pixels);
  }
};

struct PickTask {
  ImagePick p;

  TR_HD void operator()(int32_t image, int32_t channel) const {
    const Image& where = p.columns.geometry.images[image];
    const int64_t cell = p.columns.cell(image, channel), row = p.indices[cell];
    if (row < 0 || row >= where.pixels) return;
    const int64_t element = p.columns.cell(where.offset + static_cast<int32_t>(row), channel);
    const double value = load_any(p.columns.x, p.columns.dtype, p.transposed ? cell : element);
    store_any(p.output, p.columns.dtype, p.transposed ? element : cell, value);
  }
};

TR_KERNEL(ImageSum) {
  dispatch_wide(p.columns.dtype, [&]<class A>(A) {
    if (p.columns.other == nullptr) {
      reduce_columns(context, p.columns, SumReducer<A, Other::kNone>{{}, p.average, p.sum});
    } else {
      reduce_columns(context, p.columns, SumReducer<A, Other::kLikeX>{{}, p.average, p.sum});
    }
  });
}

TR_KERNEL(MaskedSum) {
  dispatch_wide(p.columns.dtype, [&]<class A>(A) {
    const MaskedReducer<A> reducer{{}, static_cast<A*>(p.sum), static_cast<A*>(p.weight)};
    reduce_columns(context, p.columns, reducer);
  });
}

TR_KERNEL(ImageMoments) {
  dispatch_wide(p.columns.dtype, [&]<class A>(A) {
    reduce_columns(context, p.columns, MomentsReducer<A>{{}, p.mean, p.variance});
  });
}

TR_KERNEL(ImageMax) {
  dispatch_wide(p.columns.dtype, [&]<class A>(A) {
    reduce_columns(context, p.columns, MaxReducer<A>{{}, p.last_nan, p.values, p.indices});
  });
}

TR_KERNEL(ImagePick) {
  for_each_item(context, p.columns.geometry.count, p.columns.channels, PickTask{p});
}

TR_KERNEL(ImageAffine) {
  dispatch_wide(p.columns.dtype,
                [&]<class A>(A) { map_columns(context, p.columns, AffineFormula<A>{}, p.output); });
}

TR_KERNEL(DivideByPixels) {
  for_each_item(context, p.columns.geometry.count, p.columns.channels, DivideTask{p});
}

}  // namespace torchragged
