// Every line of inline PTX. The emulator has a header of its own in this one's place, and
// tests/cuda/probe.cu compares the two on a card. Shared memory is addressed by byte offset.
#pragma once

#include "cuda/device.cuh"

namespace torchragged {

TR_DEVICE uint32_t shared_address(int offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory)) + offset;
}

// Zeros unless `valid`. Under an `if`, the compiler would work out each address anew.
template <int kWords>
TR_DEVICE Pack<uint32_t, kWords> load_or_zero(uintptr_t source, bool valid, Site = {}) {
  static_assert(kWords == 2 || kWords == 4);
  Pack<uint32_t, kWords> to{};
  if constexpr (kWords == 2) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.nc.v2.u32 {%0, %1}, [%2]; }"
                 : "+r"(to[0]), "+r"(to[1])
                 : "l"(source), "r"(int{valid}));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
        : "l"(source), "r"(int{valid}));
  }
  return to;
}

// The same for 2 bytes, which it widens with zeros.
TR_DEVICE uint32_t load_short_or_zero(uintptr_t source, bool valid) {
  uint32_t to = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u16 %0, [%1]; }"
               : "+r"(to)
               : "l"(source), "r"(int{valid}));
  return to;
}

// Starts a copy to shared memory, which writes zeros and reads nothing unless `valid`. Only the
// predicate, and not a source size of 0, is specified to ignore the address.
template <int kBytes, bool kThroughL1>
TR_DEVICE void copy_async(int offset, uintptr_t source, bool valid) {
  static_assert(kBytes == 16 || ((kBytes == 4 || kBytes == 8) && kThroughL1));
  const uint32_t address = shared_address(offset);
  if constexpr (kThroughL1) {
    asm volatile(
        "{ .reg .pred ignore; setp.eq.u32 ignore, %3, 0;"
        "cp.async.ca.shared.global.L2::128B [%0], [%1], %2, ignore; }" ::"r"(address),
        "l"(source), "n"(kBytes), "r"(int{valid}));
  } else {
    asm volatile(
        "{ .reg .pred ignore; setp.eq.u32 ignore, %2, 0;"
        "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, ignore; }" ::"r"(address),
        "l"(source), "r"(int{valid}));
  }
}

TR_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits for all of this thread's committed groups but the last kPending.
template <int kPending>
TR_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lane 8 * m + r gives the offset of row r of matrix m.
template <bool kTranspose>
TR_DEVICE void load_matrices(uint32_t (&to)[4], int offset) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(offset)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(offset)));
  }
}

// Only the top 19 bits of the result are defined, which are those that `mma` reads. From sm_90 on,
// ties go to even, which takes one instruction where going away from zero takes two.
TR_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  uint32_t rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#endif
  return rounded;
}

// Two 16-bit elements in one instruction.
template <class T>
TR_DEVICE uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

#define TR_MMA(shape, type)                                                           \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums[16 x 8] += a[16 x k] b[k x 8], where k is 32 bytes deep. float stands for TF32.
template <class T>
TR_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, Half>) {
    TR_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    TR_MMA("m16n8k16", "bf16");
  } else {
    TR_MMA("m16n8k8", "tf32");
  }
}

// The rest is Hopper's, for code under `if constexpr (kTargetHasWgmma)`.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kTargetHasWgmma = true;
#else
constexpr bool kTargetHasWgmma = false;
#endif

TR_DEVICE void trap() { __trap(); }

// Lets wgmma see this thread's finished writes to shared memory, once a barrier has followed.
TR_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving any use of the sums across this point.
template <int kCount>
TR_DEVICE void pin_registers(float (&sums)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < kCount * 4; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

template <int kCount>
TR_DEVICE void begin_wgmma(float (&sums)[kCount][4]) {
  pin_registers(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

TR_DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending, int kCount>
TR_DEVICE void wait_wgmma(float (&sums)[kCount][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin_registers(sums);
}

// clang-format off
#define TR_SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define TR_SUMS_32(i) TR_SUMS_8(i), TR_SUMS_8((i) + 1), TR_SUMS_8((i) + 2), TR_SUMS_8((i) + 3)
#define TR_SUMS_64(i) TR_SUMS_32(i), TR_SUMS_32((i) + 4)
#define TR_SUMS_128(i) TR_SUMS_64(i), TR_SUMS_64((i) + 8)
#define TR_SUMS_256(i) TR_SUMS_128(i), TR_SUMS_128((i) + 16)
#define TR_NAMES_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, " \
  "%13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, " \
  "%26, %27, %28, %29, %30, %31"
#define TR_NAMES_128 TR_NAMES_64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, " \
  "%45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, " \
  "%58, %59, %60, %61, %62, %63"
#define TR_NAMES_256 TR_NAMES_128 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, " \
  "%77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, " \
  "%90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, " \
  "%103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, " \
  "%116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// After the descriptors: add to the sums, keep the signs of a and b, a is not transposed.
#define TR_WGMMA(n, type, a_name, b_name, transpose_name)                                  \
  asm volatile("{ .reg .pred add; setp.eq.u32 add, 0, 0;"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {"        \
               TR_NAMES_##n "}, " a_name ", " b_name ", add, 1, 1, 0, " transpose_name "; }" \
               : TR_SUMS_##n(0) : "l"(a), "l"(b), "n"(int{kTransposeB}))
#define TR_WGMMA_ANY_WIDTH(type)                                            \
  if constexpr (kCount == 8) TR_WGMMA(64, type, "%32", "%33", "%34");       \
  if constexpr (kCount == 16) TR_WGMMA(128, type, "%64", "%65", "%66");     \
  if constexpr (kCount == 32) TR_WGMMA(256, type, "%128", "%129", "%130")
// clang-format on

// Starts sums[64 x 8 kCount] += a[64 x 16] b[16 x 8 kCount] on four warps, from descriptors.
template <class T, bool kTransposeB, int kCount>
TR_DEVICE void wgmma(float (&sums)[kCount][4], uint64_t a, uint64_t b) {
  static_assert(sizeof(T) == 2 && (kCount == 8 || kCount == 16 || kCount == 32));
  if constexpr (std::is_same_v<T, Half>) {
    TR_WGMMA_ANY_WIDTH("f16");
  } else {
    TR_WGMMA_ANY_WIDTH("bf16");
  }
}

}  // namespace torchragged
