#include "ops/process_lock.h"

#include <pthread.h>

namespace torchragged {
namespace {

std::mutex mutex;

void acquire() { mutex.lock(); }
void release() { mutex.unlock(); }

[[maybe_unused]] const int kRegistered = pthread_atfork(acquire, release, release);

}  // namespace

std::unique_lock<std::mutex> lock_process_state() { return std::unique_lock(mutex); }

}  // namespace torchragged
