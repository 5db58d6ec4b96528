// Lets the CPU kernels serve the stand-in, where the emulator would be too slow. The op layer finds
// the other kernels through this library, which links them.
#include "common/sample.h"

namespace torchragged {

TR_KERNEL(PrepareStream) {
  static_cast<void>(context);
  static_cast<void>(p);
}

// The CPU's SpreadSamples does not read the cells.
TR_KERNEL(SampleCells) {
  static_cast<void>(context);
  static_cast<void>(p);
}

}  // namespace torchragged
