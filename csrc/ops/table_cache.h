// Device copies of size tables.
//
// Ops take sizes on the host alone and upload what they have checked, so a device table can never
// disagree with the buffer. A step meets the same few tables again and again, hence the cache.
#pragma once

#include "ops/tensors.h"

namespace torchragged {

// A table is cached for the stream that uploaded it, which orders its upload, its uses and the
// reuse of its memory without an event.
Tensor table_on_device(const Tensor& like, void* stream, const void* host, int64_t bytes);

}  // namespace torchragged
