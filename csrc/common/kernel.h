// The boundary between the op layer and a back end.
//
// A back end is a shared library: the CPU kernels for one instruction set, or the CUDA kernels.
// A kernel is a function of a Context and one plain parameter struct, found by the struct's name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <sstream>
#include <stdexcept>

#ifdef __CUDACC__
#define TR_HD __host__ __device__ __forceinline__
#else
#define TR_HD inline __attribute__((always_inline))
#endif

#define TR_EXPORT extern "C" __attribute__((visibility("default")))

// Names a parameter struct, inside it.
#define TR_PARAMS(Params) static constexpr const char* kSymbol = "torchragged_" #Params

// Opens the definition of a back end's kernel for a parameter struct.
#define TR_KERNEL(Params) TR_EXPORT void torchragged_##Params(Context& context, const Params& p)

namespace torchragged {

template <class... Parts>
// NOLINTNEXTLINE(performance-unnecessary-value-param): by value, literals share one instance.
[[noreturn]] __attribute__((cold, noinline)) void fail(Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

template <class... Parts>
void check(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

template <class T>
TR_HD constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

// What the op layer lends to a kernel for the length of one call.
class Context {
 public:
  // Uninitialised memory on the kernel's device, aligned to 64 bytes. Not for use in a parallel
  // body.
  virtual void* scratch_bytes(int64_t bytes) = 0;
  // A copy of a small host table on the kernel's device. Never waits; equal tables upload once.
  virtual const void* upload_bytes(const void* host, int64_t bytes) = 0;
  // A setting made through `_C.set_option`, or 0.
  virtual int64_t option(const char* name) const = 0;
  virtual int threads() const = 0;
  // Names the path that a kernel took, for `torchragged.trace`. Not for use in a parallel body.
  virtual void note(const char* /*path*/) const {}

  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

  template <class T>
  const T* upload(const T* host, int64_t count) {
    return static_cast<const T*>(upload_bytes(host, count * static_cast<int64_t>(sizeof(T))));
  }

  // Calls body(begin, end) over [0, count) on torch's threads. The body must not throw.
  template <class Body>
  void parallel_for(int64_t count, int64_t grain, const Body& body) {
    const auto call = [](const void* erased, int64_t begin, int64_t end) {
      (*static_cast<const Body*>(erased))(begin, end);
    };
    run_parallel(count, grain, call, &body);
  }

  int device = 0;          // The current CUDA device.
  void* stream = nullptr;  // torch's current CUDA stream on it.

 protected:
  using ErasedBody = void (*)(const void*, int64_t, int64_t);
  virtual void run_parallel(int64_t count, int64_t grain, ErasedBody call, const void* body) = 0;
  ~Context() = default;
};

// Runs before anything else of an op on CUDA tensors, uploads included, and may refuse the stream.
struct PrepareStream {
  TR_PARAMS(PrepareStream);
};

}  // namespace torchragged
