// output = (x - center[channel]) * scale[channel], with constants that all images share.
#pragma once

#include "common/scalar.h"

namespace torchragged {

struct Standardize {
  TR_PARAMS(Standardize);
  int64_t elements;
  int32_t channels;
  Dtype dtype;      // Of the output.
  bool from_bytes;  // x is uint8; otherwise it has the output's type.
  const void* x;
  const double *center, *scale;  // On the host.
  void* output;
};

template <class A>
struct alignas(2 * sizeof(A)) ChannelConstants {
  A center, scale;
};

template <class Out, class In, class A>
TR_HD Out standardized(In x, A center, A scale) {
  return static_cast<Out>((static_cast<A>(x) - center) * scale);
}

// Calls body(x, output) with typed pointers.
template <class Body>
void dispatch_operands(const Standardize& p, const Body& body) {
  dispatch(p.dtype, [&]<class T>(T) {
    T* output = static_cast<T*>(p.output);
    p.from_bytes ? body(static_cast<const uint8_t*>(p.x), output)
                 : body(static_cast<const T*>(p.x), output);
  });
}

}  // namespace torchragged
