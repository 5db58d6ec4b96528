// The scheduler. A warp runs alone, lane after lane, until it reaches a block-wide barrier or ends.
#include "machine/threads.h"

#include <cstring>
#include <map>
#include <mutex>

#include "machine/fiber.h"
#include "machine/matrix.h"
#include "machine/memory.h"
#include "machine/traffic.h"

namespace torchragged {

// By default a small card, so that small tests reach the paths that big batches take.
Card current_card(const Context& context) {
  const auto setting = [&](const char* name, int fallback) {
    return context.option(name) ? static_cast<int>(context.option(name)) : fallback;
  };
  return {setting("emulator_multiprocessors", 4), setting("emulator_shared_bytes", 227 << 10),
          true};
}

// The emulated card has no streams, so it refuses none.
TR_KERNEL(PrepareStream) {
  static_cast<void>(context);
  static_cast<void>(p);
}

namespace emulator {

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

// Where the threads of a warp or block gather.
struct Meeting {
  int arrived = 0;
  Site site;

  // Whether the caller is the last of `count`.
  bool arrive(Site here, int count) {
    if (arrived == 0) site = here;
    if (site.line() != here.line() || site.column() != here.column()) {
      fault(here, "divergence: other threads wait at line ", site.line());
    }
    if (++arrived < count) return false;
    arrived = 0;
    return true;
  }
};

struct Launch {
  void (*call)(const void*);
  const void* body;
  int threads;
  bool reversed;
  int turn = 0;  // The running thread's place in the order of execution.
  int finished = 0;
  Meeting warp{}, block{};
  std::string error{};

  int thread() const { return reversed ? threads - 1 - turn : turn; }
};

Fiber host, fibers[kMaxThreads];
Launch* launch;
void* lane_operands[kWarpSize];

void pass_to(int turn) {
  Fiber& from = fibers[this_thread()];
  launch->turn = turn;
  threadIdx.x = launch->thread();
  from.switch_to(fibers[this_thread()]);
}

void expect_nobody_at(const Meeting& meeting) {
  if (meeting.arrived != 0) fault(meeting.site, "divergence: this thread never arrives here");
}

// A fiber serves the same thread of every block, so a thread that never waits costs one switch.
[[noreturn]] void thread_main() {
  for (;;) {
    launch->call(launch->body);
    expect_nobody_at(launch->warp);
    expect_nobody_at(launch->block);
    expect_no_running_copy();
    expect_no_running_product();
    if (++launch->finished < launch->threads) {
      pass_to(launch->turn + 1);
    } else {
      fibers[this_thread()].switch_to(host);
    }
  }
}

void run_block(int shared_bytes) {
  reset_shared_memory(shared_bytes);
  launch->turn = launch->finished = 0;
  threadIdx.x = launch->thread();
  host.switch_to(fibers[this_thread()]);
  count_block_traffic();
}

// "name<arguments>", from the signature of an instance of start_kernel.
std::string kernel_name(std::string signature) {
  signature.erase(0, signature.find("kKernel = ") + strlen("kKernel = "));
  signature.erase(signature.find(';'));
  for (const char* noise : {"torchragged::", "conv::", "{anonymous}::"}) {
    for (size_t at; (at = signature.find(noise)) != std::string::npos;) {
      signature.erase(at, strlen(noise));
    }
  }
  return signature;
}

}  // namespace

TR_EXPORT const char* emulator_kernel_name(const char* signature) {
  static std::string name;
  return (name = kernel_name(signature)).c_str();
}

void stop(Site site, const std::string& message) {
  launch->error = std::string(site.file_name()) + ":" + std::to_string(site.line()) + ": " +
                  message + " (thread " + std::to_string(this_thread()) + ")";
  fibers[this_thread()].switch_to(host);
  __builtin_unreachable();
}

void run_grid(const Context& context, const char* signature, const LaunchShape& shape,
              void (*call)(const void*), const void* body) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  static std::map<const char*, std::string> names;  // Or naming would be most of a dry run.
  std::string& name = names[signature];
  if (name.empty()) name = kernel_name(signature);
  check(shape.threads >= 1 && shape.threads <= kMaxThreads && shape.threads % kWarpSize == 0,
        name.c_str(), ": a block of ", shape.threads, " threads is not 1 to 32 whole warps");
  check(shape.shared_bytes >= 0 && shape.shared_bytes <= current_card(context).shared_bytes,
        name.c_str(), ": the card does not have ", shape.shared_bytes, " bytes of shared memory");
  const bool counting = context.option("emulator_recording") != 0;
  if (counting || context.option("emulator_listing")) record_launch(name, shape);
  if (context.option("emulator_dry_run")) return;
  Launch running{call, body, shape.threads, context.option("emulator_reversed") != 0};
  launch = &running;
  const auto [x, y, z] = shape.grid;
  gridDim = {static_cast<unsigned>(x), static_cast<unsigned>(y), static_cast<unsigned>(z)};
  blockDim = {static_cast<unsigned>(shape.threads), 1, 1};
  for (int thread = 0; thread < shape.threads; ++thread) fibers[thread].restart(thread_main);
  reset_products();
  count_traffic(counting);
  const int64_t last_blocks = context.option("emulator_last_blocks");
  const int64_t first = last_blocks == 0 ? 0 : std::max<int64_t>(x * y * z - last_blocks, 0);
  for (int64_t turn = first; turn < x * y * z; ++turn) {
    const int64_t block = running.reversed ? x * y * z - 1 - turn : turn;
    blockIdx = {static_cast<unsigned>(block % x), static_cast<unsigned>(block / x % y),
                static_cast<unsigned>(block / x / y)};
    run_block(shape.shared_bytes);
    check(running.error.empty(), running.error.c_str(), " in block ", block, " of ", name.c_str());
  }
}

void sync_block(Site site) {
  expect_nobody_at(launch->warp);
  if (launch->finished != 0) fault(site, "divergence: other threads have returned");
  const bool last = launch->block.arrive(site, launch->threads);
  if (last) order_block_accesses();
  pass_to(last ? 0 : launch->turn + 1);
}

void warp_collective(void* operands, void (*action)(void* const* lanes, Site), Site site) {
  if (launch->warp.arrived != launch->turn % kWarpSize) {
    fault(site, "divergence: other lanes have returned or wait at a barrier");
  }
  lane_operands[this_thread() % kWarpSize] = operands;
  const bool last = launch->warp.arrive(site, kWarpSize);
  if (last) action(lane_operands, site);
  pass_to(last ? launch->turn + 1 - kWarpSize : launch->turn + 1);
}

void sync_warp(Site site) {
  warp_collective(nullptr, [](void* const*, Site) { order_warp_accesses(); }, site);
}

uint64_t shuffle(uint64_t value, int source_lane, Site site) {
  struct Operands {
    uint64_t value, result;
    int source;
  } mine{value, 0, source_lane & (kWarpSize - 1)};
  const auto exchange = [](void* const* lanes, Site) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      auto& to = *static_cast<Operands*>(lanes[lane]);
      to.result = static_cast<Operands*>(lanes[to.source])->value;
    }
  };
  warp_collective(&mine, exchange, site);
  return mine.result;
}

}  // namespace emulator
}  // namespace torchragged
