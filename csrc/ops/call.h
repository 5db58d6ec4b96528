// One call of an op: checks its arguments, allocates on its device and runs its kernels.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <string>

#include "common/activation.h"
#include "common/geometry.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace torchragged {

// What an op takes as images. Lines are what a reduction runs along: they may be empty or as long
// as a batch, and there may be none of them, or no channels.
enum class Items { kImages, kLines };

class Call final : public Context {
 public:
  // The main operand is [pixels, channels]. It sets the device and the element type.
  Call(const char* op, const Tensor& main_operand, Items items = Items::kImages);

  template <class... Parts>
  void check(bool condition, const Parts&... parts) const {
    torchragged::check(condition, op_, ": ", parts...);
  }

  // An element type, by default the main operand's, which must be a floating-point one.
  Dtype dtype(std::optional<ScalarType> type = std::nullopt) const;
  int32_t channels() const { return static_cast<int32_t>(main_operand_.size(1)); }
  Activation activation(int64_t code) const;
  // From kernel, stride, dilation, padding before and padding after, for y and then for x. With
  // three sides, z comes first.
  Window window(const Ints& fields, int sides = 2) const;
  // From an int64 CPU [images, sides] tensor of (depths,) heights and widths that make `pixels`.
  Geometry geometry(const Tensor& sizes, int64_t pixels, int sides = 2);

  // Checks an operand's device, shape and type, which by default is the main operand's.
  void expect(const char* name, const Tensor& tensor, const Ints& shape,
              std::optional<ScalarType> type = std::nullopt) const;
  // The same, then its contiguous elements. Null for an absent operand.
  const void* read(const char* name, const OptionalTensor& tensor, const Ints& shape,
                   std::optional<ScalarType> type = std::nullopt);
  const void* read_main_operand();

  // Uninitialised and contiguous, by default of the main operand's type.
  Tensor allocate(const Ints& shape, std::optional<ScalarType> type = std::nullopt) const;
  Tensor allocate_strided(const Ints& shape, const Ints& strides, ScalarType type) const;

  template <class Params>
  void run(const Params& params) {
    using Kernel = void (*)(Context&, const Params&);
    note(Params::kSymbol);
    reinterpret_cast<Kernel>(find_kernel(main_operand_.is_cuda(), Params::kSymbol))(*this, params);
  }

  void* scratch_bytes(int64_t bytes) override;
  const void* upload_bytes(const void* host, int64_t bytes) override;
  int64_t option(const char* name) const override { return get_option(name); }
  void note(const char* path) const override { torchragged::note(path); }
  int threads() const override { return static_cast<int>(torch::stable::get_num_threads()); }

 private:
  void run_parallel(int64_t count, int64_t grain, ErasedBody call, const void* body) override;
  bool runs_cuda_kernels() const;  // On a card or under the emulator.
  void* keep(Tensor tensor);
  const void* contiguous(const Tensor& tensor);

  const char* op_;
  Tensor main_operand_;
  Items items_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> kept_;
  std::vector<std::vector<Image>> tables_;
};

}  // namespace torchragged
