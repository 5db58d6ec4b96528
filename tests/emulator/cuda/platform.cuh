// Stands in for csrc/cuda/platform.cuh, which documents these functions.
#pragma once

#include "common/scalar.h"
#include "machine/machine.h"

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's own names.
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
// NOLINTEND(bugprone-reserved-identifier)
#define TR_DEVICE inline
#define TR_DEVICE_CALL __attribute__((noinline))

namespace torchragged {

using emulator::blockDim;
using emulator::blockIdx;
using emulator::gridDim;
using emulator::Site;
using emulator::threadIdx;

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

template <auto kKernel, class... Parameters>
void start_kernel(const Context& context, const LaunchShape& shape, Parameters... parameters) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA's limit on a kernel's parameters");
  const auto body = [&] { kKernel(parameters...); };
  const auto call = [](const void* erased) { (*static_cast<decltype(&body)>(erased))(); };
  emulator::run_grid(context, __PRETTY_FUNCTION__, shape, call, &body);
}

inline void sync_block(Site site = Site::current()) { emulator::sync_block(site); }

inline void sync_warp(Site site = Site::current()) { emulator::sync_warp(site); }

template <class T>
T shuffle(T value, int source_lane, Site site = Site::current()) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4);
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = emulator::shuffle(bits, source_lane, site);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T shuffle_xor(T value, int lane_mask, Site site = Site::current()) {
  return torchragged::shuffle(value, static_cast<int>(threadIdx.x) ^ lane_mask, site);
}

template <class T>
constexpr bool kOneAccess = sizeof(T) <= 16 && (sizeof(T) & (sizeof(T) - 1)) == 0;

template <class T>
T load_global(const T* address, Site site = Site::current()) {
  static_assert(kOneAccess<T>);
  emulator::touch_global(address, sizeof(T), site);
  return *address;
}

template <class T>
void store_global(T* address, T value, Site site = Site::current()) {
  static_assert(kOneAccess<T>);
  emulator::touch_global(address, sizeof(T), site);
  *address = value;
}

template <class T>
T load_shared(int offset, Site site = Site::current()) {
  static_assert(kOneAccess<T>);
  T value;
  memcpy(&value, emulator::read_shared(offset, sizeof(T), site), sizeof(T));
  return value;
}

template <class T>
void store_shared(int offset, T value, Site site = Site::current()) {
  static_assert(kOneAccess<T>);
  memcpy(emulator::write_shared(offset, sizeof(T), site), &value, sizeof(T));
}

}  // namespace torchragged
