// Copies between a tensor's element type and the type that accumulates it.
#include "cpu/conv_pass.h"

namespace torchragged::conv {
namespace {

template <class From, class To>
void convert(const From* __restrict source, int64_t count, To* __restrict target) {
  for (int64_t i = 0; i < count; ++i) target[i] = static_cast<To>(source[i]);
}

}  // namespace

template <class A>
void read_elements(Dtype dtype, const void* source, int64_t offset, int64_t count, A* target) {
  dispatch_within<A>(
      dtype, [&]<class T>(T) { convert(static_cast<const T*>(source) + offset, count, target); });
}

template <class A>
void write_elements(Dtype dtype, const A* source, int64_t count, void* target, int64_t offset) {
  dispatch_within<A>(dtype,
                     [&]<class T>(T) { convert(source, count, static_cast<T*>(target) + offset); });
}

template void read_elements(Dtype, const void*, int64_t, int64_t, float*);
template void read_elements(Dtype, const void*, int64_t, int64_t, double*);
template void write_elements(Dtype, const float*, int64_t, void*, int64_t);
template void write_elements(Dtype, const double*, int64_t, void*, int64_t);

}  // namespace torchragged::conv
