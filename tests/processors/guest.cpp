// Runs the kernels of the library in argv[1] for the host on standard input: see channel.h.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <vector>

#include "channel.h"
#include "common/kernel.h"

namespace bridge {
namespace {

constexpr int kSocket = STDIN_FILENO;
constexpr size_t kMostPages = 1 << 17;

// Static, as a signal handler must not allocate.
Page* fetched[kMostPages];
Page as_fetched[kMostPages];
size_t fetched_count = 0;

void expect(bool condition) {
  if (!condition) _exit(1);
}

Message with_text(Kind kind, const char* text) {
  Message message{kind};
  std::snprintf(message.text, sizeof message.text, "%s", text);
  return message;
}

void fetch_page(int /*signal*/, siginfo_t* fault, void* /*registers*/) {
  const auto address = reinterpret_cast<uintptr_t>(fault->si_addr);
  void* start = static_cast<char*>(fault->si_addr) - address % kPageBytes;
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
  expect(fetched_count < kMostPages);
  expect(mmap(start, kPageBytes, PROT_READ | PROT_WRITE, kFlags, -1, 0) == start);
  expect(send(kSocket, Message{Kind::kFetch, 0, reinterpret_cast<uintptr_t>(start)}));
  expect(receive(kSocket, as_fetched[fetched_count]));
  fetched[fetched_count] = static_cast<Page*>(start);
  *fetched[fetched_count] = as_fetched[fetched_count];
  ++fetched_count;
}

void return_pages() {
  for (size_t index = 0; index < fetched_count; ++index) {
    Page* page = fetched[index];
    if (std::memcmp(page, &as_fetched[index], kPageBytes) != 0) {
      expect(send(kSocket, Message{Kind::kStore, 0, reinterpret_cast<uintptr_t>(page)}) &&
             send(kSocket, as_fetched[index]) && send(kSocket, *page));
    }
    munmap(page, kPageBytes);
  }
  fetched_count = 0;
}

class GuestContext final : public torchragged::Context {
 public:
  explicit GuestContext(int threads) : threads_(threads) {}

  void* scratch_bytes(int64_t bytes) override {
    return scratch_.emplace_back(bytes / sizeof(Line) + 1).data();
  }

  const void* upload_bytes(const void* host, int64_t bytes) override {
    return std::memcpy(scratch_bytes(bytes), host, bytes);
  }

  int64_t option(const char* name) const override {
    int64_t value = 0;
    expect(send(kSocket, with_text(Kind::kOption, name)) && receive(kSocket, value));
    return value;
  }

  int threads() const override { return threads_; }

 private:
  struct alignas(64) Line {
    uint64_t words[8] = {~0UL, ~0UL, ~0UL, ~0UL, ~0UL, ~0UL, ~0UL, ~0UL};  // NaN in every type.
  };

  // The shares that torch's threads would get, one after the other.
  void run_parallel(int64_t count, int64_t grain, ErasedBody call, const void* body) override {
    const int64_t share = std::max(grain, torchragged::ceil_div<int64_t>(count, threads_));
    for (int64_t begin = 0; begin < count; begin += share) {
      call(body, begin, std::min(count, begin + share));
    }
  }

  int threads_;
  std::vector<std::vector<Line>> scratch_;
};

Message run(void* library, const Message& request) {
  using Kernel = void (*)(torchragged::Context&, uintptr_t);
  try {
    void* kernel = dlsym(library, request.text);
    torchragged::check(kernel != nullptr, "the guest lacks a kernel");
    GuestContext context(request.threads);
    reinterpret_cast<Kernel>(kernel)(context, request.address);
    return {Kind::kDone};
  } catch (const std::exception& error) {
    return with_text(Kind::kFailed, error.what());
  }
}

}  // namespace
}  // namespace bridge

// glibc's clears lines with `dc zva`, which qemu 7 does not resume rightly after a page is fetched.
extern "C" void* memset(void* start, int value, size_t count) noexcept {
  auto* bytes = static_cast<volatile char*>(start);
  for (size_t index = 0; index < count; ++index) bytes[index] = static_cast<char>(value);
  return start;
}

int main(int count, char** arguments) {
  using namespace bridge;
  void* library = count == 2 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
  struct sigaction action{};
  action.sa_sigaction = fetch_page;
  action.sa_flags = SA_SIGINFO;
  expect(library != nullptr && sigaction(SIGSEGV, &action, nullptr) == 0);
  expect(send(kSocket, '!'));  // Ready.
  for (Message request{}; receive(kSocket, request);) {
    const Message reply = run(library, request);
    return_pages();
    expect(send(kSocket, reply));
  }
}
