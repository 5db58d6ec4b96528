// A call of an op that takes images of `sizes` to images of `out_sizes`.
#pragma once

#include "common/taps.h"
#include "ops/call.h"

// How the schema of a linear op starts; see python/torchragged/_ops/linear.py.
#define TR_LINEAR_MAP \
  "(Tensor x, Tensor sizes, Tensor out_sizes, SymInt out_pixels, bool transposed, "

namespace torchragged {

struct MappingCall {
  // A transposed op runs from the sizes of the original's output to those of its input.
  MappingCall(const char* op, const Tensor& x, const Tensor& sizes, const Tensor& out_sizes,
              int64_t out_pixels, bool transposed)
      : call(op, x),
        mapping{.source = call.geometry(sizes, x.size(0)),
                .target = call.geometry(out_sizes, out_pixels),
                .channels = call.channels(),
                .input = call.read_main_operand(),
                .output = nullptr},
        original_input(transposed ? mapping.target : mapping.source),
        original_output(transposed ? mapping.source : mapping.target) {
    call.check(mapping.source.count == mapping.target.count, "there are ", mapping.source.count,
               " input sizes but ", mapping.target.count, " output sizes");
  }

  Tensor allocate_output() {
    Tensor output = call.allocate({mapping.target.pixels, mapping.channels});
    mapping.output = output.data_ptr();
    return output;
  }

  // The contents of an int64 CPU tensor with `fields` numbers for each image.
  Ints per_image(const char* name, const Tensor& table, int64_t fields) const {
    call.check(
        table.defined() && table.is_cpu() && table.scalar_type() == ScalarType::Long &&
            table.dim() == 2 && table.size(0) == mapping.source.count && table.size(1) == fields,
        name, " must be an int64 CPU tensor of shape [", mapping.source.count, ", ", fields, "]");
    const Tensor rows = torch::stable::contiguous(table);
    const auto* first = static_cast<const int64_t*>(rows.const_data_ptr());
    return {first, first + rows.numel()};
  }

  Call call;
  Mapping mapping;
  Geometry original_input, original_output;
};

}  // namespace torchragged
