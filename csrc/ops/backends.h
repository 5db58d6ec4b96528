// Which library serves CPU and CUDA tensors, and the options that its kernels read. The
// bindings include this, so it must not include torch.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace torchragged {

// The library is opened when a tensor first needs it, so importing starts no CUDA.
void set_backend(bool cuda, const std::string& path);
void* find_kernel(bool cuda, const char* symbol);

// Returns the value that it replaces.
int64_t set_option(const std::string& name, int64_t value);
void add_to_option(const std::string& name, int64_t change);
int64_t get_option(const char* name);

// What this thread's kernels and copies have noted since it last took the notes. Notes are kept
// only while there is a reader.
void note(const char* text);
void count_note_readers(int change);
std::vector<std::string> take_notes();

// How many tables were not in the cache of table_cache.h.
int64_t table_uploads();
// Frees the idle memory of memory_cache.cpp, and returns its size.
int64_t empty_cache();

}  // namespace torchragged
