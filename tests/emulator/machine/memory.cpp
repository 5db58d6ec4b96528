#include "machine/memory.h"

#include <algorithm>
#include <vector>

#include "machine/threads.h"
#include "machine/traffic.h"

namespace torchragged::emulator {
namespace {

constexpr int kCellBytes = 2;  // The smallest element.
constexpr int16_t kSeveral = -1;
constexpr uint32_t kNever = 0, kInFlight = UINT32_MAX;

struct Access {
  uint32_t time = kNever;
  int16_t thread = 0, warp = 0;
};

struct Cell {
  Access write, read;
  uint32_t fences = 0;  // The proxy fences that the writer had made before.
};

struct Copy {
  int offset, bytes;
  size_t group;
  Site site;
};

struct ThreadState {
  std::vector<Copy> copies;
  size_t groups = 0;
  std::vector<uint32_t> fence_times;
};

std::vector<char> contents;
std::vector<Cell> cells;
std::vector<ThreadState> states;
// Time advances at each barrier. What happened before a thread's last barrier is ordered for it.
uint32_t now, block_barrier, warp_barrier[kMaxThreads / kWarpSize];

Access access_now() {
  return {now, static_cast<int16_t>(this_thread()),
          static_cast<int16_t>(this_thread() / kWarpSize)};
}

bool races(const Access& earlier, const Access& mine) {
  if (earlier.time < block_barrier) return false;
  if (earlier.thread == mine.thread && mine.thread != kSeveral) return false;
  return earlier.warp != mine.warp || earlier.time >= warp_barrier[mine.warp];
}

void check_bounds(int offset, int bytes, Site site) {
  if (offset < 0 || offset + bytes > static_cast<int>(contents.size())) {
    fault(site, "out of bounds: byte ", offset, " of ", contents.size(), " in shared memory");
  }
  if ((offset & (bytes - 1)) != 0) fault(site, "misaligned access of ", bytes, " shared bytes");
}

void expect_landed(const Cell& cell, int at, Site site) {
  if (cell.write.time == kInFlight) {
    fault(site, "missing wait: thread ", cell.write.thread, " is still copying to shared byte ",
          at);
  }
}

const void* read(int offset, int bytes, const Access& mine, Site site) {
  check_bounds(offset, bytes, site);
  for (int at = offset; at < offset + bytes; at += kCellBytes) {
    Cell& cell = cells[at / kCellBytes];
    expect_landed(cell, at, site);
    if (cell.write.time == kNever) fault(site, "read of shared byte ", at, ", which nobody wrote");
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

void stamp_write(int offset, int bytes, uint32_t time) {
  Access mine = access_now();
  mine.time = time;
  const uint32_t fences = states[this_thread()].fence_times.size();
  for (int at = offset; at < offset + bytes; at += kCellBytes) {
    cells[at / kCellBytes].write = mine;
    cells[at / kCellBytes].fences = fences;
  }
}

Access warp_access_now() {
  Access mine = access_now();
  mine.thread = kSeveral;
  return mine;
}

}  // namespace

void reset_shared_memory(int bytes) {
  contents.resize(bytes);
  cells.assign(ceil_div(bytes, kCellBytes), {});
  states.resize(blockDim.x);
  for (ThreadState& state : states) {
    state.copies.clear();
    state.fence_times.clear();
  }
  now = block_barrier = 1;
  std::ranges::fill(warp_barrier, kNever);
}

void order_block_accesses() { block_barrier = ++now; }
void order_warp_accesses() { warp_barrier[this_thread() / kWarpSize] = ++now; }
uint32_t last_block_barrier() { return block_barrier; }

void touch_global(const void* address, int bytes, Site site) {
  const auto number = reinterpret_cast<uintptr_t>(address);
  if ((number & (bytes - 1)) != 0) fault(site, "misaligned access of ", bytes, " global bytes");
  record_access(Space::kGlobal, number, bytes, site);
}

const void* read_shared(int offset, int bytes, Site site) {
  record_access(Space::kShared, offset, bytes, site);
  return read(offset, bytes, access_now(), site);
}

const void* read_shared_for_warp(int offset, Site site) {
  record_access(Space::kShared, offset, 16, site);
  return read(offset, 16, warp_access_now(), site);
}

const void* read_through_async_proxy(int offset, uint32_t started, Site site) {
  const void* data = read(offset, 16, warp_access_now(), site);
  for (int at = offset; at < offset + 16; at += kCellBytes) {
    const Cell& cell = cells[at / kCellBytes];
    if (cell.write.time >= started) {
      fault(site, "race: thread ", cell.write.thread, " wrote shared byte ", at, " under a wgmma");
    }
    const std::vector<uint32_t>& fences = states[cell.write.thread].fence_times;
    if (cell.fences == fences.size() || fences[cell.fences] >= started) {
      fault(site, "missing fence.proxy.async between thread ", cell.write.thread,
            "'s write of shared byte ", at, " and the barrier");
    }
  }
  return data;
}

void* write_shared(int offset, int bytes, Site site) {
  check_bounds(offset, bytes, site);
  record_access(Space::kShared, offset, bytes, site);
  const Access mine = access_now();
  for (int at = offset; at < offset + bytes; at += kCellBytes) {
    const Cell& cell = cells[at / kCellBytes];
    expect_landed(cell, at, site);
    if (races(cell.write, mine) || races(cell.read, mine)) {
      fault(site, "race: write of shared byte ", at, " after another thread's ",
            races(cell.write, mine) ? "write" : "read", ", with no barrier between");
    }
  }
  stamp_write(offset, bytes, now);
  return &contents[offset];
}

// A copy may land at any time until it is waited for, so its bytes are out of bounds until then.
void start_copy(int offset, const void* data, int bytes, Site site) {
  memcpy(write_shared(offset, bytes, site), data, bytes);
  stamp_write(offset, bytes, kInFlight);
  ThreadState& state = states[this_thread()];
  state.copies.push_back({offset, bytes, state.groups, site});
}

void commit_copies() { ++states[this_thread()].groups; }

void wait_copies(size_t pending) {
  ThreadState& state = states[this_thread()];
  std::erase_if(state.copies, [&](const Copy& copy) {
    const bool lands = copy.group + pending < state.groups;
    if (lands) stamp_write(copy.offset, copy.bytes, now);
    return lands;
  });
}

void expect_no_running_copy() {
  const std::vector<Copy>& copies = states[this_thread()].copies;
  if (!copies.empty()) fault(copies[0].site, "missing wait: a copy outlives its thread");
}

void fence_async_proxy() { states[this_thread()].fence_times.push_back(now); }

}  // namespace torchragged::emulator
