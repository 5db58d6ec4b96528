# The stand-in cuda device, for a CPU-only torch. python.py drives this.
cmake_minimum_required(VERSION 3.24)
project(standin LANGUAGES CXX)

set(TORCH_ROOT "" CACHE PATH "The folder of the torch package")
set(CPU_KERNELS "" CACHE FILEPATH "One of torchragged's libraries of CPU kernels")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-O1 -Wall -Wextra)

# The op layer asks the library of this name for the current stream.
add_library(torch_cuda SHARED device.cpp operators.cpp)
target_include_directories(torch_cuda SYSTEM PRIVATE "${TORCH_ROOT}/include")
target_link_directories(torch_cuda PRIVATE "${TORCH_ROOT}/lib")
target_link_libraries(torch_cuda PRIVATE torch_cpu c10)

add_library(cpu_kernels MODULE cpu_kernels.cpp)
target_include_directories(cpu_kernels PRIVATE ../../csrc)
target_link_libraries(cpu_kernels PRIVATE -Wl,--no-as-needed "${CPU_KERNELS}")
