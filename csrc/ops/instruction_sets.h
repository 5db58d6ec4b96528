// Which builds of the CPU kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace torchragged {

#ifdef __x86_64__
// For the features that older compilers' __builtin_cpu_supports has no name for.
inline bool cpuid_ecx_has(unsigned leaf, unsigned bits) {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(leaf, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bits) == bits;
}

// The compiler may use any feature of a level, and a virtual machine may hide any one of them.
// The builtin also asks whether the operating system saves the wide registers.
inline bool runs_x86_64_v3() {
  constexpr unsigned kVersion2 =
      bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B;
  return cpuid_ecx_has(1, kVersion2 | bit_F16C | bit_MOVBE | bit_XSAVE) &&
         cpuid_ecx_has(0x80000001, bit_LAHF_LM | bit_LZCNT) && __builtin_cpu_supports("avx") &&
         __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
}

inline bool runs_x86_64_v4() {
  return runs_x86_64_v3() && __builtin_cpu_supports("avx512f") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

// The best one comes last. The names and levels are those of cpu/CMakeLists.txt.
inline std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"baseline"};
#ifdef __x86_64__
  if (runs_x86_64_v3()) names.emplace_back("avx2");
  if (runs_x86_64_v4()) names.emplace_back("avx512");
#endif
  return names;
}

}  // namespace torchragged
