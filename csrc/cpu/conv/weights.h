// Moves weights between the caller's strides and the rows that the products use.
#pragma once

#include "cpu/conv/jobs.h"

namespace torchragged::conv {

// A block as rows [tap][input] of [group][output], `pitch` apart. Packing fills the rest of each
// row with zeros.
template <class A>
void pack_weights(const Pass& pass, const Phase& phase, const Block& block, A* rows, int64_t pitch);
template <class A>
void unpack_weights(const WeightPass& p, const Block& block, const A* rows, int64_t pitch);

// A weight gradient is summed in jobs, each a block over a part of the pixels, in the form above.
template <class A>
class WeightSums {
 public:
  WeightSums(Context& context, const WeightPass& p, const Blocks& blocks, int64_t parts)
      : p_(p),
        blocks_(blocks),
        parts_(parts),
        pitch_(round_up(blocks.groups.largest() * blocks.outputs.largest(), kLanes<A>)),
        size_(p.pass.taps() * blocks.inputs.largest() * pitch_),
        shared_(parts > 1 ? context.scratch<A>(jobs() * size_) : nullptr) {}

  int64_t jobs() const { return blocks_.count() * parts_; }
  Block block(int64_t job) const { return blocks_[job % blocks_.count()]; }
  int64_t part(int64_t job) const { return job / blocks_.count(); }
  int64_t pitch() const { return pitch_; }
  // A worker brings this many elements of its own to `begin`.
  int64_t private_size() const { return shared_ ? 0 : size_; }

  // Zeros for the job to add to.
  A* begin(int64_t job, A* own) const {
    A* sums = shared_ ? shared_ + job * size_ : own;
    std::fill_n(sums, size_, A(0));
    return sums;
  }
  void end(int64_t job, const A* sums) const {
    if (!shared_) unpack_weights(p_, block(job), sums, pitch_);
  }
  // Adds up the parts, in order.
  void finish(Context& context) const;

 private:
  const WeightPass& p_;
  Blocks blocks_;
  int64_t parts_, pitch_, size_;
  A* shared_;
};

}  // namespace torchragged::conv
