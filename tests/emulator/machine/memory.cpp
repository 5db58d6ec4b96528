#include "machine/memory.h"

#include <algorithm>
#include <vector>

#include "machine/threads.h"
#include "machine/traffic.h"

namespace torchragged::emulator {
namespace {

constexpr int kCellBytes = 2;  // The smallest element.
constexpr int16_t kSeveral = -1;

struct Access {
  uint32_t time = 0;  // 0 for never.
  int16_t thread = 0, warp = 0;
};

struct Cell {
  Access write, read;
};

std::vector<char> contents;
std::vector<Cell> cells;
// Time advances at each barrier. What happened before a thread's last barrier is ordered for it.
uint32_t now, block_barrier, warp_barrier[kMaxThreads / kWarpSize];

Access access_now() {
  return {now, static_cast<int16_t>(this_thread()),
          static_cast<int16_t>(this_thread() / kWarpSize)};
}

bool races(const Access& earlier, const Access& mine) {
  if (earlier.time < block_barrier || earlier.thread == mine.thread) return false;
  return earlier.warp != mine.warp || earlier.time >= warp_barrier[mine.warp];
}

void check_bounds(int offset, int bytes, Site site) {
  if (offset < 0 || offset + bytes > static_cast<int>(contents.size())) {
    fault(site, "out of bounds: byte ", offset, " of ", contents.size(), " in shared memory");
  }
  if (offset % bytes != 0) fault(site, "misaligned access of ", bytes, " shared bytes");
}

}  // namespace

void reset_shared_memory(int bytes) {
  contents.resize(bytes);
  cells.assign(ceil_div(bytes, kCellBytes), {});
  now = block_barrier = 1;
  std::ranges::fill(warp_barrier, 0);
}

void order_block_accesses() { block_barrier = ++now; }
void order_warp_accesses() { warp_barrier[this_thread() / kWarpSize] = ++now; }

void touch_global(const void* address, int bytes, Site site) {
  const auto number = reinterpret_cast<uintptr_t>(address);
  if ((number & (bytes - 1)) != 0) fault(site, "misaligned access of ", bytes, " global bytes");
  record_access(Space::kGlobal, number, bytes, site);
}

const void* read_shared(int offset, int bytes, Site site) {
  check_bounds(offset, bytes, site);
  record_access(Space::kShared, offset, bytes, site);
  const Access mine = access_now();
  for (int at = offset; at < offset + bytes; at += kCellBytes) {
    Cell& cell = cells[at / kCellBytes];
    if (cell.write.time == 0) fault(site, "read of shared byte ", at, ", which nobody wrote");
    if (races(cell.write, mine)) {
      fault(site, "race: read of shared byte ", at, " after thread ", cell.write.thread,
            "'s write, with no barrier between");
    }
    const Access earlier = cell.read;
    cell.read = mine;
    if (races(earlier, mine)) {
      cell.read.thread = kSeveral;
      if (earlier.warp != mine.warp) cell.read.warp = kSeveral;
    }
  }
  return &contents[offset];
}

void* write_shared(int offset, int bytes, Site site) {
  check_bounds(offset, bytes, site);
  record_access(Space::kShared, offset, bytes, site);
  const Access mine = access_now();
  for (int at = offset; at < offset + bytes; at += kCellBytes) {
    Cell& cell = cells[at / kCellBytes];
    if (races(cell.write, mine) || races(cell.read, mine)) {
      fault(site, "race: write of shared byte ", at, " after another thread's ",
            races(cell.write, mine) ? "write" : "read", ", with no barrier between");
    }
    cell.write = mine;
  }
  return &contents[offset];
}

}  // namespace torchragged::emulator
