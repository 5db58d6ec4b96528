include(targets.cmake)
# Targets and standard are spelled out below, since CMake 3.24 knows neither "90a" nor CUDA C++20.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD_DEFAULT "")

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")
cuda_target_flags(target_flags "${TORCH_CUDA_ARCH_LIST}" "${known}")
message(STATUS "torchragged: CUDA targets ${target_flags}")
# For `python -m torchragged info`.
list(TRANSFORM target_flags REPLACE ".*,code=" "" OUTPUT_VARIABLE targets)
list(JOIN targets " " targets)
set_property(SOURCE ../module.cpp TARGET_DIRECTORY _C APPEND PROPERTY COMPILE_DEFINITIONS
  "TR_CUDA_BUILD=\"${targets}, by nvcc ${CMAKE_CUDA_COMPILER_VERSION}\"")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
add_library(torchragged_cuda MODULE ${sources} runtime.cpp)
set_source_files_properties(runtime.cpp PROPERTIES LANGUAGE CUDA)
set_target_properties(torchragged_cuda PROPERTIES
  CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_compile_options(torchragged_cuda PRIVATE
  ${target_flags} -std=c++20 --expt-relaxed-constexpr -Xfatbin=-compress-all)
if(target_flags MATCHES "sm_90a")
  target_compile_definitions(torchragged_cuda PRIVATE TR_BUILT_FOR_SM90A)
endif()
