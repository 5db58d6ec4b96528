#include "ops/memory_cache.h"

#include <sys/mman.h>

#include <list>
#include <memory>

#include "ops/backends.h"
#include "ops/process_lock.h"

namespace torchragged {
namespace {

constexpr int64_t kLeastBytes = 256 << 10;
constexpr int64_t kHugePage = 2 << 20;
constexpr size_t kMostBlocks = 256;

struct Block {
  Tensor memory;
  int64_t bytes;
};

// Lists, so that a block moves between them without allocating, and is freed outside the lock.
using Blocks = std::list<Block>;

struct Cache {
  Blocks idle;  // The most recently freed comes first.
  int64_t idle_bytes = 0, used_bytes = 0, most_used = 0;
};

// Never destroyed: a result may be freed at exit.
Cache& cache = *new Cache;

// Under the lock. Sizes that no longer occur must not pile up to the limit in a small program.
void evict(int64_t limit, Blocks& evicted) {
  limit = std::min(limit, 2 * cache.most_used - cache.used_bytes);
  while (cache.idle_bytes > limit || cache.idle.size() > kMostBlocks) {
    cache.idle_bytes -= cache.idle.back().bytes;
    evicted.splice(evicted.end(), cache.idle, std::prev(cache.idle.end()));
  }
}

// The smallest that fits, unless a result that is kept for long would waste much of it.
bool take_idle(int64_t bytes, Blocks& taken) {
  const auto lock = lock_process_state();
  auto best = cache.idle.end();
  for (auto block = cache.idle.begin(); block != cache.idle.end(); ++block) {
    if (block->bytes < bytes || block->bytes > 2 * bytes) continue;
    if (best == cache.idle.end() || block->bytes < best->bytes) best = block;
  }
  if (best == cache.idle.end()) return false;
  cache.idle_bytes -= best->bytes;
  taken.splice(taken.end(), cache.idle, best);
  return true;
}

bool take_new(int64_t bytes, Blocks& taken) {
  bytes += bytes / 4;  // The next batch may be larger, and a page costs nothing until it is used.
  const int64_t stride = 1;
  AtenTensorHandle handle = nullptr;
  const auto status = aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(),
                                               aoti_torch_device_type_cpu(), -1, &handle);
  if (status != AOTI_TORCH_SUCCESS) return false;
  taken.push_back({Tensor(handle), bytes});
  prefer_huge_pages(taken.back().memory);
  return true;
}

void give_back(Blocks& taken) {
  const int64_t limit = get_option("cache_bytes");
  Blocks evicted;
  const auto lock = lock_process_state();
  cache.used_bytes -= taken.front().bytes;
  cache.idle_bytes += taken.front().bytes;
  cache.idle.splice(cache.idle.begin(), taken);
  evict(limit, evicted);
}

}  // namespace

void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  void* start = tensor.data_ptr();
  size_t bytes = tensor.numel() * tensor.element_size();
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, start, bytes)) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

OptionalTensor cached_empty(const Ints& shape, const Ints& strides, ScalarType type) {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  double size = aoti_torch_dtype_element_size(to<int32_t>(from(type)));
  for (const int64_t length : shape) size *= length;
  if (size < kLeastBytes) return std::nullopt;
  const int64_t limit = get_option("cache_bytes");
  if (size > limit) return std::nullopt;
  const auto bytes = static_cast<int64_t>(size);
  const auto taken = std::make_shared<Blocks>();
  if (!take_idle(bytes, *taken) && !take_new(bytes, *taken)) {
    empty_cache();
    return std::nullopt;
  }
  {
    Blocks evicted;
    const auto lock = lock_process_state();
    cache.used_bytes += taken->front().bytes;
    cache.most_used = std::max(cache.most_used, cache.used_bytes);
    evict(limit, evicted);
  }
  return torch::stable::from_blob(taken->front().memory.data_ptr(), shape, strides,
                                  torch::stable::Device(torch::headeronly::DeviceType::CPU), type,
                                  [taken](void*) { give_back(*taken); });
}

int64_t empty_cache() {
  Blocks evicted;
  const auto lock = lock_process_state();
  const int64_t bytes = cache.idle_bytes;
  cache.most_used = cache.used_bytes;
  evict(0, evicted);
  return bytes;
}

}  // namespace torchragged
