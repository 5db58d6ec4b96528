#include "ops/table_cache.h"

#include <cstring>
#include <list>
#include <string>
#include <string_view>

#include "ops/backends.h"
#include "ops/process_lock.h"

namespace torchragged {
namespace {

constexpr size_t kMaxEntries = 256;
constexpr size_t kMaxBytes = size_t{64} << 20;
constexpr uintptr_t kPerThreadStream = 2;  // cudaStreamPerThread: another stream in each thread.

struct Entry {
  int device;
  void* stream;
  std::string contents;
  Tensor table;
};

struct Cache {
  std::list<Entry> entries;  // The most recently used comes first.
  size_t bytes = 0;
  int64_t uploads = 0;
};

// Never destroyed: at exit the CUDA allocator may go first.
Cache& tables = *new Cache;

Tensor upload(const Tensor& like, const void* host, int64_t bytes) {
  // torch keeps pinned memory from reuse until the copies that read it are done.
  const Tensor staged = torch::stable::empty(
      {bytes}, ScalarType::Byte, std::nullopt,
      torch::stable::Device(torch::headeronly::DeviceType::CPU), /*pin_memory=*/like.is_cuda());
  std::memcpy(staged.data_ptr(), host, bytes);
  Tensor table = torch::stable::new_empty(like, {bytes}, ScalarType::Byte);
  torch::stable::copy_(table, staged, /*non_blocking=*/true);
  return table;
}

}  // namespace

Tensor table_on_device(const Tensor& like, void* stream, const void* host, int64_t bytes) {
  if (reinterpret_cast<uintptr_t>(stream) == kPerThreadStream) return upload(like, host, bytes);
  const std::string_view contents(static_cast<const char*>(host), bytes);
  const int device = like.get_device_index();
  {
    const auto lock = lock_process_state();
    for (auto entry = tables.entries.begin(); entry != tables.entries.end(); ++entry) {
      if (entry->device == device && entry->stream == stream && entry->contents == contents) {
        tables.entries.splice(tables.entries.begin(), tables.entries, entry);
        return entry->table;
      }
    }
  }
  Tensor table = upload(like, host, bytes);
  std::list<Entry> evicted;  // Freed after the lock is released.
  const auto lock = lock_process_state();
  tables.entries.push_front({device, stream, std::string(contents), table});
  tables.bytes += contents.size();
  ++tables.uploads;
  while (tables.entries.size() > kMaxEntries || tables.bytes > kMaxBytes) {
    tables.bytes -= tables.entries.back().contents.size();
    evicted.splice(evicted.end(), tables.entries, std::prev(tables.entries.end()));
  }
  return table;
}

int64_t table_uploads() {
  const auto lock = lock_process_state();
  return tables.uploads;
}

}  // namespace torchragged
