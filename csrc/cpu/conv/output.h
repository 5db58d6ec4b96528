// What happens to a finished sum: residual, activation, then rounding and storing, or pooling.
#pragma once

#include "cpu/conv/jobs.h"

namespace torchragged::conv {

// The sums of the images that several parts of a pooled pass share. Parts cover the images in
// order, so only a part's first and last image can be shared.
class SharedSums {
 public:
  SharedSums(Context& context, const Pass& pass, int64_t parts);

  // `side` is 0 for the part's first image and 1 for its last.
  void keep(int64_t part, int side, int32_t image, int64_t channel, int64_t count,
            const double* sums) const;
  // Adds them up in order and writes the means.
  void finish() const;

 private:
  const Pass& pass_;
  int64_t slots_;
  double* sums_ = nullptr;
  int32_t* images_ = nullptr;
};

// Residual and activation for a run of whole pixels whose float32 sums are in the output.
void finish_pixels(const Pass& pass, int64_t pixel, int64_t count);

// One thread's way out for at most `channels` output channels at a time.
template <class A>
class Output {
 public:
  Output(const Pass& pass, const SharedSums& shared, int64_t channels, Arena& arena)
      : pass_(pass),
        shared_(shared),
        row_(arena.take<A>(is_narrow(pass.dtype) ? kNarrowRun * channels : 0)),
        sums_(arena.take<double>(pass.pooled ? channels : 0)) {}

  // Whether sums can be stored straight into the output.
  static bool is_direct(const Pass& pass) { return !pass.pooled && !is_narrow(pass.dtype); }

  // For RowProduct.
  int64_t to_residual() const {
    if (!pass_.residual || !is_direct(pass_)) return 0;
    return reinterpret_cast<intptr_t>(pass_.residual) - reinterpret_cast<intptr_t>(pass_.output);
  }

  void begin(int64_t part, int64_t channel, int64_t channels);
  // Where a pixel's sums belong, if the output is direct.
  A* place(int32_t pixel) const {
    return static_cast<A*>(pass_.output) + pixel * pass_.out_channels() + channel_;
  }
  // Takes the sums of `count` pixels, which may be in their place already, and overwrites them.
  // Within a part, no pixel follows one of a later image.
  void put(A* const* rows, const int32_t* pixels, int64_t count);
  void end();

 private:
  static constexpr int64_t kNarrowRun = 16;  // Pixels that are rounded at a time.

  void pool(const A* values, int32_t pixel);
  void flush(bool last);

  const Pass& pass_;
  const SharedSums& shared_;
  A* row_;
  double* sums_;
  int64_t part_ = 0, channel_ = 0, channels_ = 0;
  int32_t image_ = -1;
  bool first_image_ = true;
};

}  // namespace torchragged::conv
