#include "cpu/conv/output.h"

#include <array>

#include "cpu/activations.h"

namespace torchragged::conv {
namespace {

template <class A, Activation kActivation>
void finish_sums(A* __restrict sums, const A* __restrict residual, int64_t count) {
  if constexpr (std::is_same_v<A, float>) {
    const int64_t i = activate_vectors<kActivation>(sums, residual, count);
    if (i == count) return;
    Floats rest[1]{};
    for (int64_t lane = 0; i + lane < count; ++lane)
      rest[0][lane] = residual ? sums[i + lane] + residual[i + lane] : sums[i + lane];
    apply<kActivation>(rest);
    store_first(sums + i, rest[0], count - i);
  } else {
    for (int64_t i = 0; i < count; ++i)
      sums[i] = activate(residual ? sums[i] + residual[i] : sums[i], kActivation);
  }
}

// The activation is a constant in each loop, so that the loop vectorises.
template <class A>
constexpr auto kFinishers = []<int... kCodes>(std::integer_sequence<int, kCodes...>) {
  return std::array{finish_sums<A, static_cast<Activation>(kCodes)>...};
}(std::make_integer_sequence<int, static_cast<int>(Activation::kCount)>{});

void write_means(const Pass& pass, int32_t image, int64_t channel, int64_t count,
                 const double* sums) {
  const double scale = 1.0 / pass.to.host[image].pixels;
  dispatch(pass.dtype, [&]<class T>(T) {
    T* means = static_cast<T*>(pass.output) + image * pass.out_channels() + channel;
    for (int64_t i = 0; i < count; ++i) means[i] = T(static_cast<Accumulator<T>>(sums[i] * scale));
  });
}

}  // namespace

void finish_pixels(const Pass& pass, int64_t pixel, int64_t count) {
  if (!pass.residual && pass.activation == Activation::kNone) return;
  const int64_t offset = pixel * pass.out_channels();
  const auto* residual = static_cast<const float*>(pass.residual);
  kFinishers<float>[static_cast<int>(pass.activation)](static_cast<float*>(pass.output) + offset,
                                                       residual ? residual + offset : nullptr,
                                                       count* pass.out_channels());
}

SharedSums::SharedSums(Context& context, const Pass& pass, int64_t parts)
    : pass_(pass), slots_(pass.pooled ? 2 * parts : 0) {
  if (!pass.pooled) return;
  sums_ = context.scratch<double>(slots_ * pass.out_channels());
  images_ = context.scratch<int32_t>(slots_);
  std::fill_n(images_, slots_, -1);
}

void SharedSums::keep(int64_t part, int side, int32_t image, int64_t channel, int64_t count,
                      const double* sums) const {
  const int64_t slot = 2 * part + side;
  if (channel == 0) images_[slot] = image;
  std::copy_n(sums, count, sums_ + slot * pass_.out_channels() + channel);
}

void SharedSums::finish() const {
  const int64_t channels = pass_.out_channels();
  for (int64_t slot = 0, next = 0; slot < slots_; slot = next) {
    double* total = sums_ + slot * channels;
    for (next = slot + 1; next < slots_; ++next) {
      if (images_[next] < 0) continue;
      if (images_[next] != images_[slot]) break;
      for (int64_t i = 0; i < channels; ++i) total[i] += sums_[next * channels + i];
    }
    if (images_[slot] >= 0) write_means(pass_, images_[slot], 0, channels, total);
  }
}

template <class A>
void Output<A>::begin(int64_t part, int64_t channel, int64_t channels) {
  part_ = part;
  channel_ = channel;
  channels_ = channels;
  image_ = -1;
  first_image_ = true;
}

template <class A>
void Output<A>::put(A* const* rows, const int32_t* pixels, int64_t count) {
  if (count == 0) return;
  const bool in_place = is_direct(pass_) && rows[0] == place(pixels[0]);
  const bool plain = !pass_.residual && pass_.activation == Activation::kNone;
  if (in_place && plain) return;
  // The compiler may fuse other multiplications and additions in a loop's tail than in its vectors.
  const bool joins_rows = !pass_.pooled && channels_ == pass_.out_channels() && !pass_.exact;
  const int64_t longest = !joins_rows ? 1 : is_narrow(pass_.dtype) ? kNarrowRun : count;
  for (int64_t i = 0, run = 1; i < count; i += run) {
    const int64_t offset = pixels[i] * pass_.out_channels() + channel_;
    for (run = 1; run < std::min(longest, count - i); ++run) {
      if (pixels[i + run] != pixels[i] + run || rows[i + run] != rows[i] + run * channels_) break;
    }
    const A* residual = nullptr;
    if (pass_.residual && is_narrow(pass_.dtype)) {
      read_elements(pass_.dtype, pass_.residual, offset, run * channels_, row_);
      residual = row_;
    } else if (pass_.residual) {
      residual = static_cast<const A*>(pass_.residual) + offset;
    }
    if (!plain)
      kFinishers<A>[static_cast<int>(pass_.activation)](rows[i], residual, run* channels_);
    if (pass_.pooled) {
      pool(rows[i], pixels[i]);
    } else if (!in_place) {
      write_elements(pass_.dtype, rows[i], run * channels_, pass_.output, offset);
    }
  }
}

template <class A>
void Output<A>::end() {
  if (image_ >= 0) flush(true);
}

template <class A>
void Output<A>::pool(const A* values, int32_t pixel) {
  if (image_ < 0 || pixel >= pass_.to.host[image_ + 1].offset) {
    if (image_ >= 0) flush(false);
    image_ = pass_.to.find(pixel);
    std::fill_n(sums_, channels_, 0.0);
  }
  for (int64_t c = 0; c < channels_; ++c) sums_[c] += values[c];
}

template <class A>
void Output<A>::flush(bool last) {
  if (first_image_ || last) {
    shared_.keep(part_, first_image_ ? 0 : 1, image_, channel_, channels_, sums_);
  } else {
    write_means(pass_, image_, channel_, channels_, sums_);
  }
  first_image_ = false;
}

template class Output<float>;
template class Output<double>;

}  // namespace torchragged::conv
