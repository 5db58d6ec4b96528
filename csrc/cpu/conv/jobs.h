// Cutting a pass into jobs, and running them on torch's threads.
#pragma once

#include <atomic>
#include <numeric>

#include "cpu/conv/pass.h"

namespace torchragged::conv {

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

// Cuts the `total` rows that each of a weight gradient's blocks sums over. Every part costs a
// block of partial sums, so beyond a job for each thread, it gets `ample` rows or more.
inline Split split_sum(int64_t total, int64_t ample, int64_t blocks, int64_t threads) {
  if (threads == 1 || blocks >= 8 * threads) return {total, 1};
  const int64_t even = threads / std::gcd(threads, blocks);
  const int64_t wanted = std::min(total / ample, ceil_div(8 * threads, blocks));
  if (wanted < even) return {total, std::max(wanted, ceil_div(threads, blocks))};
  return {total, wanted / even * even};
}

// Gives each thread a Worker(plan, arena) and a run of neighbouring jobs, which share their data.
// Once done, it helps with the others' runs, so no result may depend on which worker ran a job.
// A worker's constructor takes its memory and does not touch it.
template <class Worker, class Plan>
void run_jobs(Context& context, const Plan& plan, int64_t threads, int64_t jobs) {
  threads = std::min(threads, jobs);
  Arena measure;
  [[maybe_unused]] const Worker measured(plan, measure);
  char* memory = context.scratch<char>(threads * measure.used());
  const Split runs(jobs, threads);
  std::vector<std::atomic<int64_t>> taken(threads);
  const auto work = [&](int64_t thread, int64_t) {
    Arena arena(memory + thread * measure.used());
    Worker worker(plan, arena);
    worker.start();
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t run = (thread + turn) % threads, begin = runs.begin(run), end = runs.end(run);
      for (int64_t job = begin + taken[run]++; job < end; job = begin + taken[run]++)
        worker.run(job);
    }
  };
  if (threads == 1) return work(0, 1);
  context.parallel_for(threads, 1, work);
}

}  // namespace torchragged::conv
