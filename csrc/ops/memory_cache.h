// Reuses the memory of large CPU results once torch has freed them. malloc hands such memory back
// to the system, and faulting it in again can take longer than computing the result.
#pragma once

#include "ops/tensors.h"

namespace torchragged {

// Faulting in a large result 4 KiB at a time takes longer still.
void prefer_huge_pages(const Tensor& tensor);

// An uninitialised CPU tensor, or nothing if its size is not one that the cache serves.
OptionalTensor cached_empty(const Ints& shape, const Ints& strides, ScalarType type);

}  // namespace torchragged
