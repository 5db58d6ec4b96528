// The running block's threads, for the other parts of the machine.
#pragma once

#include <string>

#include "machine/machine.h"

namespace torchragged::emulator {

constexpr int kMaxThreads = 1024;

inline int this_thread() { return static_cast<int>(threadIdx.x); }

// Ends the launch.
[[noreturn]] void stop(Site site, const std::string& message);

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fault(Site site, Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  stop(site, message.str());
}

// Waits for the whole warp at one site. Its last lane calls `action` with every lane's `operands`.
void warp_collective(void* operands, void (*action)(void* const* lanes, Site), Site site);

}  // namespace torchragged::emulator
