# The CPU kernels for aarch64, and the program that serves them. aarch64.py drives this.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_BUILD_TYPE Release)
project(aarch64 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
add_compile_options(-Wall -Wextra -Wno-unknown-pragmas -Wno-psabi)
include_directories(../../csrc)

add_subdirectory(../../csrc/cpu cpu)
add_executable(guest guest.cpp)
target_link_libraries(guest PRIVATE ${CMAKE_DL_LIBS})
