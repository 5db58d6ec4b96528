#include "cpu/conv/weights.h"

#include "cpu/conv/gemm.h"
#include "cpu/widening_loads.h"

namespace torchragged::conv {
namespace {

// Where a block's elements lie in the weight and in the packed rows.
struct Layout {
  Layout(const Pass& pass, const Phase& phase, const Block& block, int64_t pitch)
      : phase(phase),
        first(block.group * pass.weight_group + block.input * pass.weight_in +
              block.output * pass.weight_out),
        inputs(block.inputs),
        input_stride(pass.weight_in),
        column_stride(pass.outputs == 1 ? pass.weight_group : pass.weight_out),
        run_stride(pass.weight_group),
        runs(run_stride == pass.outputs * column_stride ? 1 : block.groups),
        columns(block.groups / runs * block.outputs),
        pitch(pitch) {}

  // Whether each input's taps follow each other, and the next input's follow them.
  bool taps_are_innermost() const {
    return input_stride == phase.taps() && phase.x.weight_step == 1 &&
           phase.y.weight_step == phase.x.taps &&
           (phase.z.taps == 1 || phase.z.weight_step == phase.y.taps * phase.x.taps);
  }

  // Calls body(offset in the weight, offset in the rows) for an input at each tap.
  template <class Body>
  TR_HD void for_each_tap(int64_t input, const Body& body) const {
    for (int64_t z = 0, place = input * pitch; z < phase.z.taps; ++z) {
      for (int64_t y = 0; y < phase.y.taps; ++y) {
        for (int64_t x = 0; x < phase.x.taps; ++x, place += inputs * pitch) {
          body(first + input * input_stride + phase.weight_offset(z, y, x), place);
        }
      }
    }
  }

  const Phase& phase;
  int64_t first, inputs, input_stride, column_stride, run_stride;
  int64_t runs, columns;  // The columns are evenly spaced within a run.
  int64_t pitch;
};

// Calls body(offset in the weight, offset in the rows, lanes) for each vector of columns. Taking
// a few inputs at a time keeps both sides in the cache, whichever axis is the weight's innermost.
template <class A, class Body>
TR_HD void for_each_vector(const Layout& layout, const Body& body) {
  constexpr int64_t kInputs = 16;
  for (int64_t run = 0; run < layout.runs; ++run) {
    for (int64_t input = 0; input < layout.inputs; input += kInputs) {
      const int64_t count = std::min(kInputs, layout.inputs - input);
      for (int64_t column = 0; column < layout.columns; column += kLanes<A>) {
        const int64_t lanes = std::min<int64_t>(kLanes<A>, layout.columns - column);
        layout.for_each_tap(input, [&](int64_t offset, int64_t place) {
          offset += run * layout.run_stride + column * layout.column_stride;
          place += run * layout.columns + column;
          for (int64_t i = 0; i < count; ++i) {
            body(offset + i * layout.input_stride, place + i * layout.pitch, lanes);
          }
        });
      }
    }
  }
}

// The usual weights hold each column's elements next to each other, and move as transposed
// squares. Calls body(offset in the weight, the offsets of its rows) for each square, in the
// weight's order, or returns false.
template <class A, class Body>
TR_HD bool for_each_square(const Layout& layout, const Body& body) {
  constexpr int kSide = kLanes<A>;
  const bool by_tap = layout.input_stride == 1;
  if (layout.runs > 1 || layout.columns % kSide != 0 || layout.inputs % kSide != 0 ||
      !(by_tap || layout.taps_are_innermost())) {
    return false;
  }
  const int64_t period = layout.input_stride, tap_pitch = layout.inputs * layout.pitch;
  const auto sweep = [&](int64_t offset, int64_t place) __attribute__((always_inline)) {
    for (int64_t done = 0, tap = 0; done < layout.inputs * period; done += kSide) {
      int64_t places[kSide];
      TR_UNROLL for (int i = 0; i < kSide; ++i) {
        places[i] = place + tap * tap_pitch;
        if (++tap == period) {
          tap = 0;
          place += layout.pitch;
        }
      }
      body(offset + done, places);
    }
  };
  for (int64_t column = 0; column < layout.columns; column += kSide) {
    const int64_t shift = column * layout.column_stride;
    if (by_tap) {
      layout.for_each_tap(
          0, [&](int64_t offset, int64_t place) { sweep(offset + shift, place + column); });
    } else {
      sweep(layout.first + layout.phase.weight_offset(0, 0, 0) + shift, column);
    }
  }
  return true;
}

template <class From, class To>
__attribute__((noinline)) void copy_strided(const From* source, int64_t source_stride, To* target,
                                            int64_t target_stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    target[i * target_stride] = static_cast<To>(source[i * source_stride]);
}

template <class A, int... kLane>
TR_HD Vector<A> load_strided(const A* source, int64_t stride,
                             std::integer_sequence<int, kLane...>) {
  return stride == 1 ? load(source) : Vector<A>{source[kLane * stride]...};
}

}  // namespace

template <class A>
void pack_weights(const Pass& pass, const Phase& phase, const Block& block, A* rows,
                  int64_t pitch) {
  const Layout layout(pass, phase, block, pitch);
  const int64_t stride = layout.column_stride;
  if (block.groups * block.outputs < pitch)
    std::fill_n(rows, phase.taps() * block.inputs * pitch, A(0));
  dispatch_within<A>(pass.dtype, [&]<class T>(T) {
    const T* weight = static_cast<const T*>(pass.weight);
    const auto pack_square = [=](int64_t from, const int64_t* to) {
      Vector<A> square[kLanes<A>];
      TR_UNROLL for (int i = 0; i < kLanes<A>; ++i) {
        square[i] = load_lanes<kLanes<A>>(weight + from + i * stride);
        Stream::fetch(reinterpret_cast<uintptr_t>(weight + from + i * stride) + 128);
      }
      transpose<A>(square);
      TR_UNROLL for (int i = 0; i < kLanes<A>; ++i) store(rows + to[i], square[i]);
    };
    if (for_each_square<A>(layout, pack_square)) return;
    for_each_vector<A>(layout, [=](int64_t from, int64_t to, int64_t lanes) {
      if constexpr (std::is_same_v<T, A>) {
        constexpr std::make_integer_sequence<int, kLanes<A>> kAll;
        if (lanes == kLanes<A>) return store(rows + to, load_strided(weight + from, stride, kAll));
      } else if (lanes == kLanes<A> && stride == 1) {
        return store(rows + to, load_lanes<kLanes<A>>(weight + from));
      }
      copy_strided(weight + from, stride, rows + to, 1, lanes);
    });
  });
}

template <class A>
void unpack_weights(const WeightPass& p, const Block& block, const A* rows, int64_t pitch) {
  const Layout layout(p.pass, p.pass.phases[0], block, pitch);
  const int64_t stride = layout.column_stride;
  const auto unpack_square = [=, weight = static_cast<A*>(p.weight_grad)](int64_t to,
                                                                          const int64_t* from) {
    Vector<A> square[kLanes<A>];
    TR_UNROLL for (int i = 0; i < kLanes<A>; ++i) square[i] = load(rows + from[i]);
    transpose<A>(square);
    TR_UNROLL for (int i = 0; i < kLanes<A>; ++i) store(weight + to + i * stride, square[i]);
  };
  if (!is_narrow(p.pass.dtype) && for_each_square<A>(layout, unpack_square)) return;
  dispatch_within<A>(p.pass.dtype, [&]<class T>(T) {
    T* weight = static_cast<T*>(p.weight_grad);
    for_each_vector<A>(layout, [=](int64_t to, int64_t from, int64_t lanes) {
      copy_strided(rows + from, 1, weight + to, stride, lanes);
    });
  });
}

template <class A>
void WeightSums<A>::finish(Context& context) const {
  if (!shared_) return;
  constexpr int64_t kLeastElements = 32768;
  const int64_t blocks = blocks_.count(), grain = ceil_div(kLeastElements, size_ * parts_);
  context.parallel_for(blocks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      A* total = shared_ + index * size_;
      for (int64_t part = 1; part < parts_; ++part) {
        const A* sums = total + part * blocks * size_;
        for (int64_t i = 0; i < size_; i += kLanes<A>)
          store(total + i, load(total + i) + load(sums + i));
      }
      unpack_weights(p_, blocks_[index], total, pitch_);
    }
  });
}

template void pack_weights(const Pass&, const Phase&, const Block&, float*, int64_t);
template void pack_weights(const Pass&, const Phase&, const Block&, double*, int64_t);
template void unpack_weights(const WeightPass&, const Block&, const float*, int64_t);
template void unpack_weights(const WeightPass&, const Block&, const double*, int64_t);
template class WeightSums<float>;
template class WeightSums<double>;

}  // namespace torchragged::conv
