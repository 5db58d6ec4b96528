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

constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// Part `index` of `parts` nearly equal ones of [0, total) begins here, on a multiple of `unit`.
constexpr int64_t part_begin(int64_t total, int64_t parts, int64_t index, int64_t unit = 1) {
  return std::min(total, ceil_div(total, unit) * index / parts * unit);
}

// The 16-bit types are widened as they are read, so only float and double have kernels.
inline bool is_narrow(Dtype dtype) { return dtype == Dtype::kFloat16 || dtype == Dtype::kBFloat16; }

// Copies `count` elements of type `dtype`, `stride` apart from element `offset` on.
template <class A>
void read_elements(Dtype dtype, const void* source, int64_t offset, int64_t stride, int64_t count,
                   A* target);
template <class A>
void write_elements(Dtype dtype, const A* source, int64_t count, void* target, int64_t offset,
                    int64_t stride);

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
