// The header that every CUDA source includes: the platform, packs of elements and the launch.
#pragma once

#include "cuda/platform.cuh"

namespace torchragged {

// Elements that move in one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T elements[kCount];

  TR_HD T& operator[](int index) { return elements[index]; }
  TR_HD const T& operator[](int index) const { return elements[index]; }
};

// The elements in the widest access, of 16 bytes.
template <class T>
constexpr int kPackSize = 16 / sizeof(T);

template <int kCount, class T>
TR_DEVICE Pack<T, kCount> load_pack(const T* address, Site site = Site::current()) {
  return load_global(reinterpret_cast<const Pack<T, kCount>*>(address), site);
}

template <class T, int kCount>
TR_DEVICE void store_pack(T* address, Pack<T, kCount> pack, Site site = Site::current()) {
  store_global(reinterpret_cast<Pack<T, kCount>*>(address), pack, site);
}

// Whether every pointer allows 16-byte accesses. Null does.
template <class... Types>
bool all_aligned(const Types*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % 16 == 0;
}

// A typed array in shared memory.
template <class T>
struct Shared {
  int offset = 0;  // In bytes.

  TR_DEVICE T load(int index, Site site = Site::current()) const {
    return load_shared<T>(offset + index * int{sizeof(T)}, site);
  }
  TR_DEVICE void store(int index, T value, Site site = Site::current()) const {
    store_shared(offset + index * int{sizeof(T)}, value, site);
  }
};

constexpr int64_t kMaxGridX = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxGridYZ = 65535;

// Queues a kernel on torch's current stream: launch<kernel<T>>(context, {{blocks}, 256}, p).
template <auto kKernel, class... Arguments>
void launch(const Context& context, const LaunchShape& shape, const Arguments&... arguments) {
  const auto [x, y, z] = shape.grid;
  check(x >= 1 && y >= 1 && z >= 1 && x <= kMaxGridX && y <= kMaxGridYZ && z <= kMaxGridYZ,
        "torchragged: CUDA cannot launch a grid of ", x, " x ", y, " x ", z, " blocks");
  // Converts each argument to the type of the kernel's parameter, as a call would.
  [&]<class... Parameters>(void (*)(Parameters...)) {
    start_kernel<kKernel, Parameters...>(context, shape, arguments...);
  }(kKernel);
}

}  // namespace torchragged
