// Copies between a tensor's element type and the type that accumulates it.
#include "cpu/conv_pass.h"

namespace torchragged::conv {
namespace {

template <class From, class To>
void convert(const From* __restrict source, int64_t source_stride, To* __restrict target,
             int64_t target_stride, int64_t count) {
  if (source_stride == 1 && target_stride == 1) {
    for (int64_t i = 0; i < count; ++i) target[i] = static_cast<To>(source[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) {
      target[i * target_stride] = static_cast<To>(source[i * source_stride]);
    }
  }
}

// Calls body(T{}) for the element type, which accumulates in A.
template <class A, class Body>
void dispatch_within(Dtype dtype, const Body& body) {
  dispatch(dtype, [&]<class T>(T element) {
    if constexpr (std::is_same_v<Accumulator<T>, A>) body(element);
  });
}

}  // namespace

template <class A>
void read_elements(Dtype dtype, const void* source, int64_t offset, int64_t stride, int64_t count,
                   A* target) {
  dispatch_within<A>(dtype, [&]<class T>(T) {
    convert(static_cast<const T*>(source) + offset, stride, target, 1, count);
  });
}

template <class A>
void write_elements(Dtype dtype, const A* source, int64_t count, void* target, int64_t offset,
                    int64_t stride) {
  dispatch_within<A>(dtype, [&]<class T>(T) {
    convert(source, 1, static_cast<T*>(target) + offset, stride, count);
  });
}

template void read_elements(Dtype, const void*, int64_t, int64_t, int64_t, float*);
template void read_elements(Dtype, const void*, int64_t, int64_t, int64_t, double*);
template void write_elements(Dtype, const float*, int64_t, void*, int64_t, int64_t);
template void write_elements(Dtype, const double*, int64_t, void*, int64_t, int64_t);

}  // namespace torchragged::conv
