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
target_compile_definitions(bindings PRIVATE
  "TR_CUDA_BUILD=\"${targets}, by nvcc ${CMAKE_CUDA_COMPILER_VERSION}\"")

# nvcc spends seconds on the headers of each file and cannot precompile them, so the sources are
# dealt into a few units. Names that are local to a file must differ from those of the others.
file(GLOB_RECURSE sources RELATIVE ${PROJECT_SOURCE_DIR}/csrc CONFIGURE_DEPENDS *.cu *.cpp)
set(turn 0)
foreach(source IN LISTS sources)
  string(APPEND includes_${turn} "#include \"${source}\"\n")
  math(EXPR turn "(${turn} + 1) % 4")
endforeach()
add_library(torchragged_cuda MODULE)
foreach(turn RANGE 3)
  file(CONFIGURE OUTPUT unit_${turn}.cu CONTENT "@includes_${turn}@" @ONLY)
  target_sources(torchragged_cuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/unit_${turn}.cu)
endforeach()
set_target_properties(torchragged_cuda PROPERTIES
  CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_compile_options(torchragged_cuda PRIVATE
  ${target_flags} -std=c++20 --expt-relaxed-constexpr -Xfatbin=-compress-all)
if(target_flags MATCHES "sm_90a")
  target_compile_definitions(torchragged_cuda PRIVATE TR_BUILT_FOR_SM90A)
endif()
