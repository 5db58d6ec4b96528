// A stack of its own for each emulated thread.
#pragma once

#ifndef __x86_64__
#include <ucontext.h>
#endif

#include <cstddef>

namespace torchragged::emulator {

class Fiber {
 public:
  // Makes the next switch to this fiber call `entry`, which must not return. A fiber that is never
  // restarted stands for the stack of the host thread.
  void restart(void (*entry)());
  void switch_to(Fiber& next);

 private:
  char* stack_ = nullptr;
#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace torchragged::emulator
