#include "ops/backends.h"

#include <dlfcn.h>

#include <atomic>
#include <map>
#include <utility>

#include "common/kernel.h"
#include "ops/process_lock.h"

namespace torchragged {
namespace {

struct Backend {
  std::string path;
  void* library = nullptr;
};

Backend cpu_backend, cuda_backend;
std::map<std::string, int64_t, std::less<>> options;

constexpr size_t kMostNotes = 64;  // A thread that nobody traces never takes its notes.
std::atomic<int> note_readers;
thread_local std::vector<std::string> notes;

}  // namespace

void set_backend(bool cuda, const std::string& path) {
  const auto lock = lock_process_state();
  (cuda ? cuda_backend : cpu_backend) = {path, nullptr};
}

void* find_kernel(bool cuda, const char* symbol) {
  const auto lock = lock_process_state();
  Backend& backend = cuda ? cuda_backend : cpu_backend;
  if (backend.library == nullptr) {
    check(!backend.path.empty(),
          "torchragged was built without CUDA kernels. Put nvcc on the PATH and install it again "
          "with `pip install --force-reinstall --no-deps --no-cache-dir`, or move the batch to "
          "the CPU");
    backend.library = dlopen(backend.path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (backend.library == nullptr) fail("torchragged cannot load its kernels: ", dlerror());
  }
  void* kernel = dlsym(backend.library, symbol);
  check(kernel != nullptr, backend.path, " lacks ", symbol, ": build torchragged again");
  return kernel;
}

int64_t set_option(const std::string& name, int64_t value) {
  const auto lock = lock_process_state();
  return std::exchange(options[name], value);
}

void add_to_option(const std::string& name, int64_t change) {
  const auto lock = lock_process_state();
  options[name] += change;
}

void note(const char* text) {
  if (note_readers > 0 && notes.size() < kMostNotes) notes.emplace_back(text);
}

void count_note_readers(int change) { note_readers += change; }

std::vector<std::string> take_notes() { return std::exchange(notes, {}); }

int64_t get_option(const char* name) {
  const auto lock = lock_process_state();
  const auto found = options.find(name);
  return found == options.end() ? 0 : found->second;
}

}  // namespace torchragged
