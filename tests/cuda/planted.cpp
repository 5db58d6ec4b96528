// Faults for `python -m torchragged check` to find. A library of these, linked to the emulator's
// kernels, is a back end with all the others intact.
#include <dlfcn.h>

#include <cstdlib>

#include "common/conv.h"
#include "common/pool.h"
#include "common/resample.h"
#include "common/standardize.h"

namespace torchragged {
namespace {

bool spoiled = false;  // As a CUDA context is after an illegal address.

template <class Params>
void run_intact(Context& context, const Params& p) {
  check(!spoiled, "an illegal memory access was encountered");
  using Kernel = void (*)(Context&, const Params&);
  reinterpret_cast<Kernel>(dlsym(RTLD_NEXT, Params::kSymbol))(context, p);
}

}  // namespace

// One element is wrong, in the backward pass alone, and in one dtype.
TR_KERNEL(ConvInputGrad) {
  run_intact(context, p);
  if (p.layer.dtype != Dtype::kFloat32) return;
  const int64_t count = int64_t{p.layer.source.pixels} * p.layer.in_channels;
  static_cast<float*>(p.input_grad)[count - 1] += 0.01F;
}

TR_KERNEL(MaxPool) {
  spoiled = true;
  run_intact(context, p);
}

TR_KERNEL(Resize) { std::_Exit(3); }

TR_KERNEL(Standardize) { run_intact(context, p); }

}  // namespace torchragged
