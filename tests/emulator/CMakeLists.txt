# The CUDA sources, compiled for the CPU as one more back end. harness.py drives this.
cmake_minimum_required(VERSION 3.24)
project(emulator LANGUAGES CXX)

option(SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)
# This folder comes first, so that its cuda/ headers take the place of the real ones.
include_directories(. ${csrc})
add_compile_options(-O1 -Wall -Wextra -Wno-unknown-pragmas -Wno-psabi -fno-strict-aliasing)
# The checks left out would triple the build. They guard pointers, as ASan and the machine do.
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all
  -fno-sanitize=null,alignment,object-size,vptr,pointer-overflow)

file(GLOB machine_sources CONFIGURE_DEPENDS machine/*.cpp)
add_library(machine OBJECT ${machine_sources})
target_compile_options(machine PRIVATE -O3)

function(add_emulated_library name)
  add_library(${name} MODULE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_link_libraries(${name} PRIVATE machine)
  # Kernels touch global memory in their own code, so the machine itself can stay fast. Their
  # stacks go unchecked, which spares telling ASan of each switch; UBSan checks array indices.
  if(SANITIZE)
    target_compile_options(${name} PRIVATE ${sanitizers} -Og -g1 --param=asan-stack=0
      --param=asan-instrumentation-with-call-threshold=0)
    target_link_options(${name} PRIVATE ${sanitizers})
    # So that between the two builds, both ways of reading a window run.
    target_compile_definitions(${name} PRIVATE TR_EMULATE_BLACKWELL)
  endif()
endfunction()

add_emulated_library(probe ../cuda/probe.cu)
add_emulated_library(mistakes ../cuda/mistakes.cu)

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${csrc}/cuda/*.cu)
# The emulator stands in for the CPU back end, which also has the kernels that CUDA lacks.
add_emulated_library(kernels ${kernel_sources} ${csrc}/cpu/pack.cpp ${csrc}/cpu/resize_bytes.cpp
  ${csrc}/cpu/narrow_softmax.cpp ${csrc}/cpu/prelu.cpp ${csrc}/cpu/reduce_rows.cpp
  ${csrc}/cpu/arithmetic.cpp ${csrc}/cpu/join_columns.cpp ${csrc}/cpu/along_side.cpp)
