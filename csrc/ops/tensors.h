// The parts of torch's stable ABI that the ops use, and how an op is registered.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

// Registers `function` as torchragged::function for CPU and CUDA tensors.
#define TR_CPU_OP(function, signature)                                                      \
  STABLE_TORCH_LIBRARY_FRAGMENT(torchragged, library) { library.def(#function signature); } \
  STABLE_TORCH_LIBRARY_IMPL(torchragged, CPU, library) {                                    \
    library.impl(#function, TORCH_BOX(&(function)));                                        \
  }

#define TR_OP(function, signature)                        \
  TR_CPU_OP(function, signature)                          \
  STABLE_TORCH_LIBRARY_IMPL(torchragged, CUDA, library) { \
    library.impl(#function, TORCH_BOX(&(function)));      \
  }

namespace torchragged {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Ints = std::vector<int64_t>;

}  // namespace torchragged
