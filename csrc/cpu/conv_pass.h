// The forward pass and the input gradient in one form, and what all convolution paths share.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "common/conv.h"
#include "cpu/simd.h"

namespace torchragged::conv {

// Output origin + i * step reads the inputs start + i * stride + tap * dilation.
struct Axis {
  int64_t taps, dilation, start, stride, origin, step;
  int64_t weight_start, weight_step;  // Where the taps lie in the weight, in elements.
};

// The outputs that share their taps. Only a strided input gradient has more than one phase.
struct Phase {
  Axis y, x;

  int64_t taps() const { return y.taps * x.taps; }
  int64_t weight_offset(int64_t tap_y, int64_t tap_x) const {
    return y.weight_start + tap_y * y.weight_step + x.weight_start + tap_x * x.weight_step;
  }
};

// Reads `from` and writes `to`. For the input gradient, these are the layer's target and source.
struct Pass {
  Geometry from, to;
  std::vector<Phase> phases;
  bool has_gaps;                    // Some outputs belong to no phase, and get the bias alone.
  int64_t groups, inputs, outputs;  // Channels of one group.
  int64_t weight_group, weight_in, weight_out;  // Strides in elements.
  Dtype dtype;
  const void *input, *weight, *bias, *residual;
  Activation activation;
  void* output;
  bool pooled;
  const bool* only;  // If set, says for each image whether to compute it.

  int64_t in_channels() const { return groups * inputs; }
  int64_t out_channels() const { return groups * outputs; }

  int64_t taps() const {
    int64_t total = 0;
    for (const Phase& phase : phases) total += phase.taps();
    return total;
  }
};

// The gradient of `pass`'s weight. The pass is a forward one, of which only the input is set.
struct WeightPass {
  Pass pass;
  const void* output_grad;
  void* weight_grad;
};

template <class A>
void convolve_direct(Context& context, const Pass& pass);
template <class A>
void weight_grad_direct(Context& context, const WeightPass& p);

// For float32 and the 16-bit types. Both return false, and leave the pass to the direct path, if
// it does not suit them.
bool convolve_winograd(Context& context, const Pass& pass);
bool weight_grad_winograd(Context& context, const WeightPass& p);

constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// A pitch for rows of `count` elements that is an odd number of cache lines if they are long, so
// that a column does not crowd into a few of the cache's sets.
template <class A>
constexpr int64_t spaced(int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(A);
  return count <= 4 * kLine ? round_up(count, kLanes<A>) : (ceil_div(count, kLine) | 1) * kLine;
}

// Cuts [0, total) into nearly equal pieces that begin on multiples of `unit`.
class Split {
 public:
  Split() = default;
  Split(int64_t total, int64_t pieces, int64_t unit = 1)
      : total_(total),
        unit_(unit),
        units_(ceil_div(total, unit)),
        pieces_(std::clamp<int64_t>(pieces, 1, units_)) {}

  // Into pieces of about `size` at most.
  static Split by_size(int64_t total, int64_t size, int64_t unit = 1) {
    return {total, ceil_div(total, round_up(std::max<int64_t>(size, 1), unit)), unit};
  }

  int64_t pieces() const { return pieces_; }
  int64_t begin(int64_t index) const { return std::min(total_, units_ * index / pieces_ * unit_); }
  int64_t end(int64_t index) const { return begin(index + 1); }
  int64_t size(int64_t index) const { return end(index) - begin(index); }
  int64_t largest() const { return std::min(total_, ceil_div(units_, pieces_) * unit_); }

 private:
  int64_t total_ = 0, unit_ = 1, units_ = 0, pieces_ = 1;
};

// Some of a weight's groups, and the same inputs and outputs in each of them.
struct Block {
  int64_t group, groups, input, inputs, output, outputs;
};

struct Blocks {
  Split groups, inputs, outputs;

  int64_t count() const { return groups.pieces() * inputs.pieces() * outputs.pieces(); }
  Block operator[](int64_t index) const {
    const int64_t output = index % outputs.pieces(), rest = index / outputs.pieces();
    const int64_t input = rest % inputs.pieces(), group = rest / inputs.pieces();
    return {groups.begin(group), groups.size(group),    inputs.begin(input),
            inputs.size(input),  outputs.begin(output), outputs.size(output)};
  }
};

// The 16-bit types are widened as they are read, so only float and double have kernels.
inline bool is_narrow(Dtype dtype) { return dtype == Dtype::kFloat16 || dtype == Dtype::kBFloat16; }

// Calls body(T{}) for the element type, which accumulates in A.
template <class A, class Body>
void dispatch_within(Dtype dtype, const Body& body) {
  dispatch(dtype, [&]<class T>(T element) {
    if constexpr (std::is_same_v<Accumulator<T>, A>) body(element);
  });
}

// These copy `count` elements of type `dtype`, from element `offset` on.
template <class A>
void read_elements(Dtype dtype, const void* source, int64_t offset, int64_t count, A* target);
template <class A>
void write_elements(Dtype dtype, const A* source, int64_t count, void* target, int64_t offset);

// The elements where they lie, or widened into `copy`.
template <class A>
TR_HD const A* view_elements(Dtype dtype, const void* source, int64_t offset, int64_t count,
                             A* copy) {
  if (!is_narrow(dtype)) return static_cast<const A*>(source) + offset;
  read_elements(dtype, source, offset, count, copy);
  return copy;
}

// The same for the output's gradient, readable up to a whole number of vectors. What follows the
// elements is arbitrary, and reaches only sums that are never written.
template <class A>
TR_HD const A* view_grads(const WeightPass& p, int64_t offset, int64_t count, A* copy) {
  const bool fits = offset + round_up(count, kLanes<A>) <= p.pass.to.pixels * p.pass.out_channels();
  if (fits) return view_elements(p.pass.dtype, p.output_grad, offset, count, copy);
  read_elements(p.pass.dtype, p.output_grad, offset, count, copy);
  return copy;
}

// Fills `size` elements: `count` of the bias, if there is one, and then zeros.
template <class A>
void read_bias(const Pass& pass, int64_t channel, int64_t count, A* target, int64_t size) {
  std::fill_n(target, size, A(0));
  if (pass.bias) read_elements(pass.dtype, pass.bias, channel, count, target);
}

// Calls body(image, y, x_begin, x_end) for each piece of an image row within rows [begin, end).
template <class Body>
TR_HD void for_each_line(const Geometry& geometry, int64_t begin, int64_t end, const Body& body) {
  int32_t index = geometry.find(begin);
  const Image* image = &geometry.host[index];
  const int32_t inside = begin - image->offset;
  int64_t y = inside / image->width, x = inside % image->width;
  while (begin < end) {
    const int64_t count = std::min(image->width - x, end - begin);
    body(index, y, x, x + count);
    begin += count;
    x = 0;
    if (++y == image->height) {
      y = 0;
      image = &geometry.host[++index];
    }
  }
}

// Hands out pieces of one allocation. Without memory it only adds up their sizes.
class Arena {
 public:
  explicit Arena(char* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    T* piece = memory_ ? reinterpret_cast<T*>(memory_ + used_) : nullptr;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), 64);
    return piece;
  }
  int64_t used() const { return used_; }

 private:
  char* memory_;
  int64_t used_ = 0;
};

// How many threads a pass of so many multiplications is worth waking.
inline int64_t useful_threads(const Context& context, double multiplications) {
  constexpr double kLeastPerThread = 200'000;
  return std::clamp<double>(multiplications / kLeastPerThread, 1, context.threads());
}

// Gives each thread a Worker(plan, arena), which runs whichever job is next. No result may depend
// on which worker ran a job. A worker's constructor takes its memory and does not touch it.
template <class Worker, class Plan>
void run_jobs(Context& context, const Plan& plan, int64_t threads, int64_t jobs) {
  threads = std::min(threads, jobs);
  Arena measure;
  [[maybe_unused]] const Worker measured(plan, measure);
  char* memory = context.scratch<char>(threads * measure.used());
  std::atomic<int64_t> next = 0;
  const auto work = [&](int64_t thread, int64_t) {
    Arena arena(memory + thread * measure.used());
    Worker worker(plan, arena);
    worker.start();
    for (int64_t job = next++; job < jobs; job = next++) worker.run(job);
  };
  if (threads == 1) return work(0, 1);
  context.parallel_for(threads, 1, work);
}

}  // namespace torchragged::conv
