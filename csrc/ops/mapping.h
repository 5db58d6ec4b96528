// A call of an op that takes images or volumes of `sizes` to images of `out_sizes`.
#pragma once

#include "common/volume.h"
#include "ops/call.h"

// How the schema of a linear op starts; see python/torchragged/_ops/linear.py.
#define TR_LINEAR_MAP \
  "(Tensor x, Tensor sizes, Tensor out_sizes, SymInt out_pixels, bool transposed, "

namespace torchragged {

struct MappingCall {
  // A transposed op runs from the sizes of the original's output to those of its input.
  MappingCall(const char* op, const Tensor& x, const Tensor& sizes, const Tensor& out_sizes,
              int64_t out_pixels, bool transposed, int side_count = 2)
      : call(op, x),
        sides(side_count),
        mapping{.source = call.geometry(sizes, x.size(0), sides),
                .target = call.geometry(out_sizes, out_pixels, sides),
                .channels = call.channels(),
                .input = call.read_main_operand(),
                .output = nullptr},
        original_input(transposed ? mapping.target : mapping.source),
        original_output(transposed ? mapping.source : mapping.target) {
    call.check(mapping.source.count == mapping.target.count, "there are ", mapping.source.count,
               " input sizes but ", mapping.target.count, " output sizes");
    if (sides == 3) stack();
  }

  // An item's sides, outermost first.
  int64_t length(const Image& item, int side) const {
    return side == sides - 1 ? item.width : side == sides - 2 ? item.height : item.depth();
  }

  std::string describe(const Image& item) const {
    const std::string plane = std::to_string(item.height) + "x" + std::to_string(item.width);
    return sides == 3 ? std::to_string(item.depth()) + "x" + plane : plane;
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
  int sides;
  Mapping mapping;  // Of volumes, it holds them as images of depth * height rows.
  Geometry original_input, original_output;
  const Slices* slices = nullptr;  // Of volumes only.

 private:
  void stack() {
    std::vector<Slices> table(mapping.source.count);
    for (int32_t index = 0; index < mapping.source.count; ++index) {
      const Image &in = mapping.source.host[index], &out = mapping.target.host[index];
      table[index] = {in.depth(), in.height, out.depth(), out.height};
    }
    slices = call.upload(table.data(), mapping.source.count);
    stack(mapping.source, stacked_[0]);
    stack(mapping.target, stacked_[1]);
  }

  void stack(Geometry& geometry, std::vector<Image>& table) {
    table.assign(geometry.host, geometry.host + geometry.count + 1);
    for (Image& item : table) item.height = item.pixels ? item.pixels / item.width : 0;
    geometry.host = table.data();
    geometry.images = call.upload(table.data(), geometry.count + 1);
  }

  std::vector<Image> stacked_[2];
};

}  // namespace torchragged
