// Shared memory that knows who touched it last, so that a race shows in any order of execution.
#pragma once

#include "machine/machine.h"

namespace torchragged::emulator {

void reset_shared_memory(int bytes);
void order_block_accesses();
void order_warp_accesses();
void expect_no_running_copy();

uint32_t last_block_barrier();
// 16 bytes that one lane names and its whole warp receives.
const void* read_shared_for_warp(int offset, Site site);
// 16 bytes that a wgmma has been reading since the block barrier at `started`, until now.
const void* read_through_async_proxy(int offset, uint32_t started, Site site);

}  // namespace torchragged::emulator
