// A record of launches, with a model of their bank conflicts and 32-byte sectors. Not a speed.
//
// The n-th access that each lane of a warp makes at one site counts as one request.
#pragma once

#include <string>

#include "machine/machine.h"

namespace torchragged::emulator {

enum class Space { kGlobal, kShared };

void record_launch(const std::string& kernel, const LaunchShape& shape);
// Whether accesses count towards the launch that was recorded last.
void count_traffic(bool counting);
// An access of 0 bytes keeps a lane that skips one in step with its warp.
void record_access(Space space, uint64_t address, int bytes, Site site);
void count_block_traffic();

}  // namespace torchragged::emulator
