// A back end that hands every kernel to the guest: see channel.h. KERNELS lists their symbols.
#include <sys/socket.h>

#include <cstdio>
#include <mutex>

#include "channel.h"
#include "common/kernel.h"

namespace bridge {
namespace {

using torchragged::check;

// Only the bytes that the kernel changed: the rest of a page may be this process's live stack.
bool store_changes(int socket, Page& page) {
  Page before{}, after{};
  if (!receive(socket, before) || !receive(socket, after)) return false;
  for (size_t index = 0; index < kPageBytes; ++index) {
    if (before.bytes[index] != after.bytes[index]) page.bytes[index] = after.bytes[index];
  }
  return true;
}

void run_in_guest(const char* symbol, const torchragged::Context& context, const void* parameters) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const int socket = static_cast<int>(context.option("guest_socket"));
  Message message{Kind::kRun, context.threads(), reinterpret_cast<uintptr_t>(parameters)};
  std::snprintf(message.text, sizeof message.text, "%s", symbol);
  bool connected = send(socket, message);
  while (connected && receive(socket, message)) {
    auto* page = reinterpret_cast<Page*>(message.address);  // NOLINT(performance-no-int-to-ptr)
    check(message.kind != Kind::kFailed, std::string(message.text));
    if (message.kind == Kind::kDone) return;
    if (message.kind == Kind::kOption) connected = send(socket, context.option(message.text));
    if (message.kind == Kind::kFetch) connected = send(socket, *page);
    if (message.kind == Kind::kStore) connected = store_changes(socket, *page);
  }
  shutdown(socket, SHUT_RDWR);  // Or later calls would wait for a guest that is out of step.
  torchragged::fail(symbol, " crashed under qemu, or touched memory that is not there");
}

}  // namespace
}  // namespace bridge

#define KERNEL(symbol)                                                           \
  TR_EXPORT void symbol(torchragged::Context& context, const void* parameters) { \
    bridge::run_in_guest(#symbol, context, parameters);                          \
  }
#ifdef KERNELS
KERNELS
#endif
