// Shared memory that knows who touched it last, so that a race shows in any order of execution.
#pragma once

#include "machine/machine.h"

namespace torchragged::emulator {

void reset_shared_memory(int bytes);
void order_block_accesses();
void order_warp_accesses();

}  // namespace torchragged::emulator
