#include "machine/fiber.h"

#include <sys/mman.h>

#include "common/kernel.h"

namespace torchragged::emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kGuardBytes = 64 << 10;

char* allocate_stack() {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  check(memory != MAP_FAILED && mprotect(memory, kGuardBytes, PROT_NONE) == 0,
        "the emulator cannot allocate a stack");
  return static_cast<char*>(memory) + kGuardBytes;
}

}  // namespace

#ifdef __x86_64__

// swapcontext makes a system call, which would be nearly all of the emulator's time.
extern "C" void switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

void Fiber::restart(void (*entry)()) {
  if (stack_ == nullptr) stack_ = allocate_stack();
  // Stacks that all start at one offset in their page would share a few sets of the cache.
  const size_t stagger = reinterpret_cast<uintptr_t>(stack_) / (kGuardBytes + kStackBytes) % 61;
  void** top = reinterpret_cast<void**>(stack_ + kStackBytes - stagger * 576);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(entry);
  stack_pointer_ = static_cast<void*>(top - 8);
}

void Fiber::switch_to(Fiber& next) {
  if (&next != this) switch_stacks(&stack_pointer_, next.stack_pointer_);
}

#else

void Fiber::restart(void (*entry)()) {
  if (stack_ == nullptr) stack_ = allocate_stack();
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack_;
  context_.uc_stack.ss_size = kStackBytes;
  makecontext(&context_, entry, 0);
}

void Fiber::switch_to(Fiber& next) {
  if (&next != this) swapcontext(&context_, &next.context_);
}

#endif

}  // namespace torchragged::emulator
