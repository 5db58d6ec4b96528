// Stands in for csrc/cuda/ptx.cuh, which documents these functions.
#pragma once

#include "cuda/device.cuh"

namespace torchragged {

constexpr bool kTargetHasWgmma = true;

template <class T>
constexpr Dtype kDtypeOf = std::is_same_v<T, Half>       ? Dtype::kFloat16
                           : std::is_same_v<T, BFloat16> ? Dtype::kBFloat16
                                                         : Dtype::kFloat32;

inline uint32_t shared_address(int offset) { return emulator::kSharedBase + offset; }

// The source is read here, where AddressSanitizer sees it.
template <class T>
TR_DEVICE_CALL T load_if(uintptr_t source, bool valid, Site site) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the instruction takes a number.
  const auto* address = reinterpret_cast<const T*>(valid ? source : 0);
  emulator::touch_global(address, valid ? sizeof(*address) : 0, site);
  return valid ? *address : T{};
}

template <int kWords>
Pack<uint32_t, kWords> load_or_zero(uintptr_t source, bool valid, Site site = Site::current()) {
  return load_if<Pack<uint32_t, kWords>>(source, valid, site);
}

inline uint32_t load_short_or_zero(uintptr_t source, bool valid, Site site = Site::current()) {
  return load_if<uint16_t>(source, valid, site);
}

template <int kBytes, bool kThroughL1>
TR_DEVICE_CALL void copy_async(int offset, uintptr_t source, bool valid,
                               Site site = Site::current()) {
  const auto words = load_or_zero<kBytes / 4>(source, valid, site);
  emulator::start_copy(offset, &words, kBytes, site);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

template <bool kTranspose>
void load_matrices(uint32_t (&to)[4], int offset, Site site = Site::current()) {
  emulator::load_matrices(to, offset, kTranspose, site);
}

// To nearest, with ties away from zero.
inline uint32_t round_to_tf32(uint32_t bits) {
  const bool is_nan = (bits & 0x7fffffffu) > 0x7f800000u;
  return (is_nan ? 0x7fffffffu : bits + 0x1000u) & ~0x1fffu;
}

template <class T>
uint32_t narrow_pair(float low, float high) {
  return T(low).bits | uint32_t{T(high).bits} << 16;
}

template <class T>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
         Site site = Site::current()) {
  emulator::mma(kDtypeOf<T>, sums, a, b0, b1, site);
}

inline void trap() { __builtin_trap(); }

inline void fence_async_proxy() { emulator::fence_async_proxy(); }

template <int kCount>
void begin_wgmma(float (&)[kCount][4], Site site = Site::current()) {
  emulator::begin_wgmma(site);
}

inline void commit_wgmma(Site site = Site::current()) { emulator::commit_wgmma(site); }

template <int kPending, int kCount>
void wait_wgmma(float (&)[kCount][4], Site site = Site::current()) {
  emulator::wait_wgmma(kPending, site);
}

template <class T, bool kTransposeB, int kCount>
void wgmma(float (&sums)[kCount][4], uint64_t a, uint64_t b, Site site = Site::current()) {
  emulator::wgmma(kDtypeOf<T>, sums[0], 8 * kCount, a, b, kTransposeB, site);
}

}  // namespace torchragged
