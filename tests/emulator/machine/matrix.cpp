// The tensor-core instructions. tests/cuda/test_instructions.py holds their layouts against CuTe's.
#include "machine/matrix.h"

#include <deque>
#include <utility>
#include <vector>

#include "machine/memory.h"
#include "machine/threads.h"

namespace torchragged::emulator {
namespace {

float widen(Dtype dtype, uint16_t bits) {
  return dtype == Dtype::kFloat16 ? static_cast<float>(bit_cast<Half>(bits))
                                  : static_cast<float>(bit_cast<BFloat16>(bits));
}

// Adds a[16][depth] b[depth][8] to four sums of each lane.
void multiply(float* const (&sums)[kWarpSize], int first, const float (&a)[16][16],
              const float (&b)[16][8], int depth) {
  for (int row = 0; row < 16; ++row) {
    float products[8] = {};
    for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 1  // Left as a loop, it becomes one vector instruction.
      for (int column = 0; column < 8; ++column) products[column] += a[row][k] * b[k][column];
    }
    for (int column = 0; column < 8; ++column) {
      sums[row % 8 * 4 + column / 2][first + row / 8 * 2 + column % 2] += products[column];
    }
  }
}

struct MmaOperands {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];
};

template <Dtype kDtype>
void run_mma(void* const* lanes, Site) {
  constexpr int kPerWord = kDtype == Dtype::kFloat32 ? 1 : 2;
  const auto element = [](uint32_t word, int index) {
    return kPerWord == 1 ? bit_cast<float>(word & ~0x1fffu) : widen(kDtype, word >> 16 * index);
  };
  float a[16][16], b[16][8];
  float* sums[kWarpSize];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& mine = *static_cast<const MmaOperands*>(lanes[lane]);
    sums[lane] = mine.sums;
    for (int deep = 0; deep < 2; ++deep) {
      for (int index = 0; index < kPerWord; ++index) {
        const int k = (4 * deep + lane % 4) * kPerWord + index;
        for (int far = 0; far < 2; ++far) {
          a[8 * far + lane / 4][k] = element(mine.a[2 * deep + far], index);
        }
        b[k][lane / 4] = element(mine.b[deep], index);
      }
    }
  }
  multiply(sums, 0, a, b, 8 * kPerWord);
}

// One warp's quarter of a wgmma, which reads its operands until it is waited for.
struct Product {
  float* sums[kWarpSize];
  Dtype dtype;
  int columns;
  uint64_t a, b;
  bool transpose_b;
  Site site;
  uint32_t started;
};

struct Queue {
  bool fenced = false;
  std::vector<Product> open;
  std::deque<std::vector<Product>> committed;
};

Queue queues[kMaxThreads / kWarpSize];

Queue& my_queue() { return queues[this_thread() / kWarpSize]; }

// The 16 bytes of an operand that start at (row or column, depth).
int locate(uint64_t descriptor, bool transposed, int line, int k, Site site) {
  if (descriptor >> 46 != uint64_t{1} << 16) fault(site, "only the 128-byte swizzle is emulated");
  const auto field = [&](int shift) { return static_cast<int>(descriptor >> shift & 0x3fff) * 16; };
  const int start = field(0), leading = field(16), stride = field(32);
  const int address =
      transposed ? start + line / 64 * leading + line % 64 * 2 + k / 8 * stride + k % 8 * 128
                 : start + line / 8 * stride + line % 8 * 128 + k * 2;
  return (address ^ (address >> 7 & 7) << 4) - kSharedBase;
}

// Reads `kCount` rows or columns from `first` on, and calls put(line, k, value).
template <int kCount, class Put>
void read_operand(const Product& product, uint64_t descriptor, bool transposed, int first,
                  const Put& put) {
  for (int line = 0; line < kCount; line += transposed ? 8 : 1) {
    for (int k = 0; k < 16; k += transposed ? 1 : 8) {
      const int offset = locate(descriptor, transposed, first + line, k, product.site);
      const auto* bits = static_cast<const uint16_t*>(
          read_through_async_proxy(offset, product.started, product.site));
      for (int i = 0; i < 8; ++i) {
        put(transposed ? line + i : line, transposed ? k : k + i, widen(product.dtype, bits[i]));
      }
    }
  }
}

void finish(const Product& product) {
  float a[16][16], b[16][8];
  read_operand<16>(product, product.a, false, this_thread() / kWarpSize % 4 * 16,
                   [&](int row, int k, float value) { a[row][k] = value; });
  for (int first = 0; first < product.columns; first += 8) {
    read_operand<8>(product, product.b, product.transpose_b, first,
                    [&](int column, int k, float value) { b[k][column] = value; });
    multiply(product.sums, first / 2, a, b, 16);
  }
}

}  // namespace

void load_matrices(uint32_t* to, int offset, bool transpose, Site site) {
  struct Operands {
    uint32_t* to;
    const uint16_t* row;
    bool transpose;
  } mine{to, static_cast<const uint16_t*>(read_shared_for_warp(offset, site)), transpose};
  const auto deal = [](void* const* lanes, Site) {
    const auto at = [&](int lane) { return *static_cast<const Operands*>(lanes[lane]); };
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int g = lane / 4, t = lane % 4 * 2;
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto element = [&](int i) -> uint32_t {
          return at(0).transpose ? at(8 * matrix + i).row[g] : at(8 * matrix + g).row[i];
        };
        at(lane).to[matrix] = element(t) | element(t + 1) << 16;
      }
    }
  };
  warp_collective(&mine, deal, site);
}

void mma(Dtype dtype, float* sums, const uint32_t* a, uint32_t b0, uint32_t b1, Site site) {
  MmaOperands mine{sums, a, {b0, b1}};
  warp_collective(&mine,
                  dtype == Dtype::kFloat16    ? run_mma<Dtype::kFloat16>
                  : dtype == Dtype::kBFloat16 ? run_mma<Dtype::kBFloat16>
                                              : run_mma<Dtype::kFloat32>,
                  site);
}

void begin_wgmma(Site site) {
  if (blockDim.x % (4 * kWarpSize) != 0) fault(site, "wgmma needs whole groups of four warps");
  warp_collective(nullptr, [](void* const*, Site) { my_queue().fenced = true; }, site);
}

void wgmma(Dtype dtype, float* sums, int columns, uint64_t a, uint64_t b, bool transpose_b,
           Site site) {
  Product mine{{sums}, dtype, columns, a, b, transpose_b, site, 0};
  const auto start = [](void* const* lanes, Site here) {
    if (!my_queue().fenced) fault(here, "wgmma without a wgmma.fence since the last commit");
    Product product = *static_cast<const Product*>(lanes[0]);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const auto& other = *static_cast<const Product*>(lanes[lane]);
      if (other.a != product.a || other.b != product.b) fault(here, "lanes' descriptors differ");
      product.sums[lane] = other.sums[0];
    }
    product.started = last_block_barrier();
    my_queue().open.push_back(product);
  };
  warp_collective(&mine, start, site);
}

void commit_wgmma(Site site) {
  const auto commit = [](void* const*, Site) {
    my_queue().committed.push_back(std::exchange(my_queue().open, {}));
    my_queue().fenced = false;
  };
  warp_collective(nullptr, commit, site);
}

void wait_wgmma(size_t pending, Site site) {
  const auto wait = [](void* const* lanes, Site) {
    auto& committed = my_queue().committed;
    for (; committed.size() > *static_cast<const size_t*>(lanes[0]); committed.pop_front()) {
      for (const Product& product : committed.front()) finish(product);
    }
  };
  warp_collective(&pending, wait, site);
}

void reset_products() {
  for (Queue& queue : queues) queue = {};
}

void expect_no_running_product() {
  const Queue& queue = my_queue();
  if (!queue.open.empty()) fault(queue.open[0].site, "a wgmma is never committed");
  for (const auto& group : queue.committed) {
    if (!group.empty()) fault(group[0].site, "a wgmma is never waited for");
  }
}

}  // namespace torchragged::emulator
