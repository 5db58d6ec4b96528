// Runs kernels that are called from Python with plain pointers, without the op layer.
#pragma once

#include <string>

#include "common/kernel.h"

namespace torchragged {

class StandaloneContext final : public Context {
 public:
  explicit StandaloneContext(bool recording) : recording_(recording) {}

  void* scratch_bytes(int64_t) override { fail("no scratch memory here"); }
  const void* upload_bytes(const void*, int64_t) override { fail("no uploads here"); }
  int threads() const override { return 1; }
  int64_t option(const char* name) const override {
    return recording_ && std::string(name) == "emulator_recording";
  }

 private:
  void run_parallel(int64_t, int64_t, ErasedBody, const void*) override { fail("no threads here"); }

  bool recording_;
};

// Calls body(context), and returns the message of what it throws, or null.
template <class Body>
const char* run_standalone(bool recording, const Body& body) {
  static std::string message;
  try {
    StandaloneContext context(recording);
    body(context);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace torchragged
