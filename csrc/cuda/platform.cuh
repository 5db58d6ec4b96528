// What kernels need from CUDA itself. The emulator has a header of its own in this one's place, so
// kernels use nothing else: no __shared__, __syncthreads, intrinsics, atomics or <<<>>>.
#pragma once

#include <cuda_runtime.h>

#include "common/scalar.h"
#include "cuda/card.h"

#define TR_DEVICE __device__ __forceinline__
#define TR_DEVICE_CALL __device__ __noinline__

namespace torchragged {

void start_erased_kernel(const Context& context, const void* kernel, const LaunchShape& shape,
                         void** arguments);

template <auto kKernel, class... Parameters>
void start_kernel(const Context& context, const LaunchShape& shape, Parameters... parameters) {
  void* arguments[] = {&parameters...};
  start_erased_kernel(context, reinterpret_cast<const void*>(kKernel), shape, arguments);
}

// Every thread of the block or warp must reach the same call of these four.
TR_DEVICE void sync_block() { __syncthreads(); }
TR_DEVICE void sync_warp() { __syncwarp(); }

template <class T>
TR_DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(~0u, value, source_lane);
}

template <class T>
TR_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(~0u, value, lane_mask);
}

// The built-in type that moves a T in one instruction; nvcc may split the copy of a struct.
template <class T>
using Bits = std::conditional_t<
    sizeof(T) == 16, uint4,
    std::conditional_t<sizeof(T) == 8, uint2,
                       std::conditional_t<sizeof(T) == 4, uint32_t,
                                          std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>>>;

// The source line of an access, which only the emulator keeps. Wrappers pass their caller's on.
struct Site {
  TR_HD static constexpr Site current() { return {}; }
};

// Accesses are of 1, 2, 4, 8 or 16 bytes, aligned to their size. `load_global` is for memory that
// the running kernel does not write.
template <class T>
TR_DEVICE T load_global(const T* address, Site = {}) {
  return bit_cast<T>(__ldg(reinterpret_cast<const Bits<T>*>(address)));
}

template <class T>
TR_DEVICE void store_global(T* address, T value, Site = {}) {
  *reinterpret_cast<Bits<T>*>(address) = bit_cast<Bits<T>>(value);
}

// Shared memory is the launch's `shared_bytes`, addressed by byte offset.
extern __shared__ __align__(1024) char shared_memory[];

template <class T>
TR_DEVICE T load_shared(int offset, Site = {}) {
  return bit_cast<T>(*reinterpret_cast<const Bits<T>*>(shared_memory + offset));
}

template <class T>
TR_DEVICE void store_shared(int offset, T value, Site = {}) {
  *reinterpret_cast<Bits<T>*>(shared_memory + offset) = bit_cast<Bits<T>>(value);
}

}  // namespace torchragged
