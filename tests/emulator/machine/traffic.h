// A record of launches, with a model of their bank conflicts and 32-byte sectors. Not a speed.
//
// The n-th access that each lane of a warp makes at one site counts as one request.
#pragma once

#include <string>

#include "machine/machine.h"

namespace torchragged::emulator {

enum class Space { kGlobal, kShared };

void begin_traffic(bool recording, const std::string& kernel, const LaunchShape& shape);
// An access of 0 bytes keeps a lane that skips one in step with its warp.
void record_access(Space space, uint64_t address, int bytes, Site site);
void count_block_traffic();

}  // namespace torchragged::emulator
