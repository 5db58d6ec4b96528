# The same sources, once per instruction set. Each is a library of its own, so that the linker
# cannot pick an AVX-512 copy of an inline function for the baseline.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)

function(add_cpu_backend name)
  add_library(torchragged_${name} MODULE ${sources})
  # These two let loops with comparisons and square roots vectorise; neither changes a value.
  target_compile_options(torchragged_${name} PRIVATE -fno-math-errno -fno-trapping-math ${ARGN})
  target_precompile_headers(torchragged_${name} PRIVATE
    <algorithm> <atomic> <cmath> <functional> <memory> <numeric> <sstream> <vector>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_backend(baseline)
  add_cpu_backend(avx2 -march=x86-64-v3)
  add_cpu_backend(avx512 -march=x86-64-v4 -mprefer-vector-width=512)
else()
  add_cpu_backend(baseline)  # NEON is part of the aarch64 baseline.
endif()
