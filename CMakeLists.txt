cmake_minimum_required(VERSION 3.24)
project(torchragged LANGUAGES CXX)

set(TORCH_ROOT "" CACHE PATH "The folder of the torch package")
set(TORCH_CUDA_ARCH_LIST "" CACHE STRING "CUDA targets as torch spells them; empty for all")
option(TORCHRAGGED_CUDA "Build the CUDA kernels when nvcc is found" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-unknown-pragmas>")
include_directories(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Only this module touches torch, through its stable ABI: one binary serves 2.11 and later.
file(GLOB op_sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
pybind11_add_module(_C NO_EXTRAS ${op_sources})
target_include_directories(_C SYSTEM PRIVATE "${TORCH_ROOT}/include")
target_compile_definitions(_C PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
target_precompile_headers(_C PRIVATE
  <torch/csrc/stable/library.h> <torch/csrc/stable/ops.h> <torch/csrc/stable/tensor.h>)
target_link_directories(_C PRIVATE "${TORCH_ROOT}/lib")
target_link_libraries(_C PRIVATE torch_cpu ${CMAKE_DL_LIBS})
# torch is always imported first, and the one that we built against may be gone by then.
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)

# The bindings must not see torch's headers, among which 2.11 has a pybind11 that refuses the stable
# ABI. Optimising them takes seconds, and no op goes through them. They are linked last, so the ops
# keep their own copy of any inline function.
add_library(bindings OBJECT csrc/module.cpp)
target_link_libraries(bindings PRIVATE pybind11::module)
target_compile_options(bindings PRIVATE -O0 -fPIC)
target_link_libraries(_C PRIVATE bindings)

if(TORCHRAGGED_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # nvcc may have been installed since the last build.
  endif()
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(TORCHRAGGED_CUDA AND CMAKE_CUDA_COMPILER)
  add_subdirectory(csrc/cuda)
elseif(TORCHRAGGED_CUDA)
  message(NOTICE "torchragged: found no nvcc: building for the CPU only")
else()
  message(STATUS "torchragged: TORCHRAGGED_CUDA=0: building for the CPU only")
endif()

# Last, so that its many short files fill the cores while nvcc finishes.
add_subdirectory(csrc/cpu)
