// A cuda device whose memory is the host's. It has one card and one stream, and works at once.
#pragma once

#include <c10/core/Allocator.h>

#include <atomic>
#include <cstdint>

namespace standin {

// device.py reads and writes this through ctypes, so its `State` has the same fields.
struct State {
  // Settings.
  std::atomic<int64_t> dry_run;       // Operators give outputs of the right shape, and no values.
  std::atomic<int64_t> refuse_waits;  // As under torch.cuda.set_sync_debug_mode("error").
  // Counts.
  std::atomic<int64_t> operators;  // torch's own that reach the device, other than views.
  std::atomic<int64_t> uploads;
  std::atomic<int64_t> pageable_uploads;
  std::atomic<int64_t> waits;                // Calls in which a host would wait for a card.
  std::atomic<int64_t> shaping_nanoseconds;  // A dry run's own work to find its outputs' shapes.
  std::atomic<int64_t> bytes;
  std::atomic<int64_t> peak_bytes;
};

extern "C" State standin_state;

inline const c10::Device kCard(c10::kCUDA, 0);

void expect_card(c10::Device device);
c10::Allocator* device_allocator();
bool is_pinned(const void* address);

}  // namespace standin
