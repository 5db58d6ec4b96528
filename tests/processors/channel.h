// How a kernel that is called in the tests' process (host.cpp) runs under qemu (guest.cpp).
//
// Both processors lay out a struct alike, so the guest takes the host's parameters as they are,
// pointers included. When it first touches one of the host's pages, it fetches that page to the
// same address. After the kernel, it sends back the bytes that changed.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdlib>

namespace bridge {

constexpr size_t kPageBytes = 4096;

enum class Kind { kRun, kOption, kFetch, kStore, kFailed, kDone };

struct Message {
  Kind kind;
  int threads = 0;
  uintptr_t address = 0;  // Of the parameters, or of a page.
  char text[496] = {};    // A kernel's symbol, an option's name or an error.
};

struct Page {
  unsigned char bytes[kPageBytes];
};

// With `read` or `write`. False if the other side has gone, or the memory is not there.
template <class Move, class Byte>
bool transfer(Move move, int socket, Byte* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t moved = move(socket, data + done, bytes - done);
    if (moved <= 0) return false;
    done += moved;
  }
  return true;
}

template <class T>
bool send(int socket, const T& value) {
  return transfer(write, socket, reinterpret_cast<const char*>(&value), sizeof(T));
}

template <class T>
bool receive(int socket, T& value) {
  return transfer(read, socket, reinterpret_cast<char*>(&value), sizeof(T));
}

}  // namespace bridge
