// The one lock over all state that threads share: options, back ends and the caches.
//
// A forked child has only the thread that forked, so a lock that another thread held would stay
// held. fork() therefore waits for this one. Add no other, and no function-local static that is
// initialised at run time, whose guard is a lock too.
#pragma once

#include <mutex>

namespace torchragged {

// The holder must not call torch, which may wait for the GIL of a thread that is forking.
[[nodiscard]] std::unique_lock<std::mutex> lock_process_state();

}  // namespace torchragged
