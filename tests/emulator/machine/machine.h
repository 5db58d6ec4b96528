// The emulated card, as the stand-in headers in ../cuda see it.
//
// Each thread is a fiber, and one block runs at a time. A kernel that breaks a rule ends its launch
// with an exception that names the rule, the source line, the block and the thread.
#pragma once

#include <source_location>

#include "common/scalar.h"
#include "cuda/card.h"

namespace torchragged::emulator {

using Site = std::source_location;

struct Index {
  unsigned x, y, z;
};

extern Index threadIdx, blockIdx, blockDim, gridDim;

void run_grid(const Context& context, const char* signature, const LaunchShape& shape,
              void (*call)(const void*), const void* body);

void sync_block(Site site);
void sync_warp(Site site);
uint64_t shuffle(uint64_t value, int source_lane, Site site);

// These check and count an access, which the caller then makes.
void touch_global(const void* address, int bytes, Site site);
const void* read_shared(int offset, int bytes, Site site);
void* write_shared(int offset, int bytes, Site site);

// Where the launch's shared memory starts among the addresses that descriptors hold.
constexpr int kSharedBase = 1024;

void start_copy(int offset, const void* data, int bytes, Site site);
void commit_copies();
void wait_copies(size_t pending);

void load_matrices(uint32_t* to, int offset, bool transpose, Site site);
void mma(Dtype dtype, float* sums, const uint32_t* a, uint32_t b0, uint32_t b1, Site site);

void fence_async_proxy();
void begin_wgmma(Site site);
void wgmma(Dtype dtype, float* sums, int columns, uint64_t a, uint64_t b, bool transpose_b,
           Site site);
void commit_wgmma(Site site);
void wait_wgmma(size_t pending, Site site);

}  // namespace torchragged::emulator
