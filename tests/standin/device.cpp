// What torch asks of a device apart from operators: memory, pinned memory, a guard and hooks.
#include "device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace standin {

State standin_state;

namespace {

constexpr size_t kAlignment = 512;  // That of torch's CUDA allocator.

// Live allocations, by address.
class Blocks {
 public:
  char* allocate(size_t bytes) {
    void* block = nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, posix_memalign(&block, kAlignment, bytes) == 0,
                     "the stand-in is out of memory for ", bytes, " bytes");
    const std::lock_guard lock(mutex_);
    return sizes_.emplace(static_cast<char*>(block), bytes).first->first;
  }

  size_t release(void* block) {
    const std::lock_guard lock(mutex_);
    const size_t bytes = sizes_.extract(static_cast<char*>(block)).mapped();
    std::free(block);
    return bytes;
  }

  bool contains(const void* address) {
    const std::lock_guard lock(mutex_);
    const auto* byte = static_cast<const char*>(address);
    auto block = sizes_.upper_bound(byte);
    if (block == sizes_.begin()) return false;
    --block;
    return byte < block->first + block->second;
  }

 private:
  std::mutex mutex_;
  std::map<char*, size_t, std::less<>> sizes_;
};

// Never destroyed, since tensors outlive static objects.
Blocks& device_blocks = *new Blocks;
Blocks& pinned_blocks = *new Blocks;

struct HostAllocator : c10::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct DeviceAllocator : HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, kCard};
    char* block = device_blocks.allocate(bytes);
    // NaN in every float type, so that an output which nobody wrote does not pass for zeros.
    if (!standin_state.dry_run) std::memset(block, 0xff, bytes);
    const int64_t held = standin_state.bytes += static_cast<int64_t>(bytes);
    if (held > standin_state.peak_bytes) standin_state.peak_bytes = held;
    return {block, block, release, kCard};
  }

  static void release(void* block) {
    standin_state.bytes -= static_cast<int64_t>(device_blocks.release(block));
  }
} allocator;

struct PinnedAllocator : HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::kCPU};
    char* block = pinned_blocks.allocate(bytes);
    return {block, block, [](void* freed) { pinned_blocks.release(freed); }, c10::kCPU};
  }
} pinned_allocator;

// Work is done when its call returns, so an event has always happened.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return kCard; }
  void setDevice(c10::Device device) const override { expect_card(device); }

  c10::Device exchangeDevice(c10::Device device) const override {
    expect_card(device);
    return kCard;
  }

  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(c10::DeviceIndex) const override {}

  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, kCard); }
};

// Random operators run on the host, so they draw from its generators.
struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return kCard.index(); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &allocator; }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }

  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

}  // namespace

void expect_card(c10::Device device) {
  TORCH_CHECK(device.index() <= kCard.index(), "CUDA error: invalid device ordinal");
}

c10::Allocator* device_allocator() { return &allocator; }

bool is_pinned(const void* address) { return pinned_blocks.contains(address); }

extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  *stream = nullptr;
  return 0;
}

}  // namespace standin

namespace at {
REGISTER_ALLOCATOR(kCUDA, &standin::allocator)
C10_REGISTER_GUARD_IMPL(CUDA, standin::Guard)
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, standin::Hooks)
}  // namespace at
