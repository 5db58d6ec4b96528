// Copies between a tensor's element type and the type A that accumulates it. 16-bit elements pass
// through small float buffers, so that most loops are compiled only for float and double.
#pragma once

#include "common/scalar.h"

namespace torchragged {

// Calls body(T{}) for the element type, which accumulates in A.
template <class A, class Body>
void dispatch_within(Dtype dtype, const Body& body) {
  dispatch(dtype, [&]<class T>(T element) {
    if constexpr (std::is_same_v<Accumulator<T>, A>) body(element);
  });
}

// These copy `count` elements of type `dtype`, from element `offset` on.
template <class A>
void read_elements(Dtype dtype, const void* source, int64_t offset, int64_t count, A* target);
template <class A>
void write_elements(Dtype dtype, const A* source, int64_t count, void* target, int64_t offset);

// The elements where they lie, or widened into `copy`.
template <class A>
TR_HD const A* view_elements(Dtype dtype, const void* source, int64_t offset, int64_t count,
                             A* copy) {
  if (!is_narrow(dtype)) return static_cast<const A*>(source) + offset;
  read_elements(dtype, source, offset, count, copy);
  return copy;
}

}  // namespace torchragged
