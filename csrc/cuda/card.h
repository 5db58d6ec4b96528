// What a launcher knows about the card, and how it describes a launch.
#pragma once

#include "common/kernel.h"

namespace torchragged {

constexpr int kWarpSize = 32;
// A kernel that takes more must always take the same, or two host threads could race to set it.
constexpr int kSharedBytesWithoutOptIn = 48 << 10;

struct Card {
  int multiprocessors;
  int shared_bytes;  // The most that one block can have.
  bool has_wgmma;    // The card is a Hopper, and the library was built for it.
};

Card current_card(const Context& context);

struct Grid {
  int64_t x, y = 1, z = 1;
};

// Blocks are one-dimensional.
struct LaunchShape {
  Grid grid;
  int threads;
  int shared_bytes = 0;
};

}  // namespace torchragged
