#include "common/copy.h"

#include <algorithm>

#include "ops/call.h"

namespace torchragged {
namespace {

// One buffer's part of a plan's row: a base, then a stride for each loop.
struct Side {
  const char* name;
  const int64_t* fields;
  int64_t size;
};

// One source's plan, checked and simplified.
class Boxes {
 public:
  Boxes(const Call& call, const Tensor& plan, int64_t source_size, int64_t size, bool swapped)
      : call_(call) {
    call.check(plan.defined() && plan.is_cpu() && plan.scalar_type() == ScalarType::Long &&
                   plan.dim() == 3 && plan.size(1) == 3 && plan.size(2) >= 1,
               "a plan must be an int64 CPU tensor of shape [rows, 3, 1 + loops]");
    const int64_t rows = plan.size(0), width = plan.size(2);
    call.check(width - 1 <= kMaxCopyLoops, "a plan has at most ", kMaxCopyLoops, " loops, got ",
               width - 1);
    const Tensor dense = plan.is_contiguous() ? plan : torch::stable::contiguous(plan);
    const auto* row = static_cast<const int64_t*>(dense.const_data_ptr());
    boxes_.reserve(rows + 1);
    loops_.reserve(rows * (width - 1));
    for (; row_ < rows; ++row_, row += 3 * width) {
      add({row + 1, row + width},
          {.name = "source", .fields = row + (swapped ? 2 : 1) * width, .size = source_size},
          {.name = "result", .fields = row + (swapped ? 1 : 2) * width, .size = size});
    }
    open_box(0, 0);
  }

  int64_t elements() const { return elements_; }

  StridedCopy params(const void* source, const Tensor& result) const {
    return {.source = source,
            .result = result.mutable_data_ptr(),
            .element_bytes = static_cast<int32_t>(result.element_size()),
            .count = std::ssize(boxes_) - 1,
            .boxes = boxes_.data(),
            .loops = loops_.data()};
  }

 private:
  using Extents = std::span<const int64_t>;

  void open_box(int64_t from, int64_t to) {
    boxes_.push_back(
        {.from = from, .to = to, .elements_before = elements_, .loops_before = std::ssize(loops_)});
  }

  void check_side(Extents extents, const Side& side) const {
    int64_t lowest = side.fields[0], highest = lowest;
    bool overflow = false;
    for (size_t loop = 0; loop < extents.size(); ++loop) {
      const int64_t stride = side.fields[1 + loop];
      call_.check(stride != 0 || extents[loop] == 1, "row ", row_, " has a stride of 0 in the ",
                  side.name, ", which would use an element twice");
      int64_t reach = 0;
      overflow |= __builtin_mul_overflow(extents[loop] - 1, stride, &reach);
      int64_t& bound = stride < 0 ? lowest : highest;
      overflow |= __builtin_add_overflow(bound, reach, &bound);
    }
    call_.check(!overflow && lowest >= 0 && highest < side.size, "row ", row_,
                " reaches outside the ", side.name, " of ", side.size, " elements");
  }

  void add(Extents extents, const Side& source, const Side& result) {
    int64_t elements = 1;
    bool empty = false, overflow = false;
    for (const int64_t extent : extents) {
      call_.check(extent >= 0, "row ", row_, " has the negative extent ", extent);
      empty |= extent == 0;
      overflow |= __builtin_mul_overflow(elements, extent, &elements);
    }
    if (empty) return;
    check_side(extents, source);
    check_side(extents, result);
    // This also bounds the work that a wrong plan can ask for.
    call_.check(!overflow && elements <= std::min(source.size, result.size) - elements_,
                "a plan copies more elements than its source or the result holds");

    CopyLoop sorted[kMaxCopyLoops];
    int count = 0;
    int64_t from = source.fields[0], to = result.fields[0];
    for (size_t index = extents.size(); index-- > 0;) {
      CopyLoop loop{.extent = extents[index],
                    .from = source.fields[1 + index],
                    .to = result.fields[1 + index]};
      if (loop.extent == 1) continue;
      if (loop.to < 0) {
        from += (loop.extent - 1) * loop.from;
        to += (loop.extent - 1) * loop.to;
        loop = {.extent = loop.extent, .from = -loop.from, .to = -loop.to};
      }
      int place = count++;
      for (; place > 0 && sorted[place - 1].to > loop.to; --place)
        sorted[place] = sorted[place - 1];
      sorted[place] = loop;
    }
    open_box(from, to);
    elements_ += elements;
    for (int index = 0; index < count; ++index) {
      const CopyLoop& loop = sorted[index];
      CopyLoop* inner = index > 0 ? &loops_.back() : nullptr;
      if (inner && loop.from == inner->from * inner->extent &&
          loop.to == inner->to * inner->extent) {
        inner->extent *= loop.extent;
      } else {
        loops_.push_back(loop);
      }
    }
  }

  const Call& call_;
  int64_t row_ = 0, elements_ = 0;
  std::vector<CopyBox> boxes_;
  std::vector<CopyLoop> loops_;
};

// With `swapped`, the plans' source and result sides change places, which gives the gradient.
Tensor strided_copy(const std::vector<Tensor>& sources, const std::vector<Tensor>& plans,
                    int64_t size, bool swapped) {
  check(!sources.empty() && sources.size() == plans.size() && sources[0].defined(),
        "strided_copy: expected at least one source, and a plan for each");
  // A source has any shape, so an empty [pixels, channels] tensor gives the device and the type.
  Call call("strided_copy", torch::stable::new_empty(sources[0], {0, 1}));
  call.check(size >= 0, "the size must not be negative, got ", size);
  std::vector<Boxes> checked;
  checked.reserve(sources.size());
  std::vector<const void*> data;
  int64_t unwritten = size;
  for (size_t index = 0; index < sources.size(); ++index) {
    const Tensor& source = sources[index];
    call.check(source.defined(), "a source is missing");
    const auto shape = source.sizes();
    data.push_back(call.read("a source", source, Ints(shape.begin(), shape.end())));
    unwritten -= checked.emplace_back(call, plans[index], source.numel(), size, swapped).elements();
    call.check(unwritten >= 0, "the plans copy more elements than the result holds");
  }
  Tensor result = call.allocate({size});
  if (unwritten > 0) torch::stable::zero_(result);
  for (size_t index = 0; index < sources.size(); ++index) {
    if (checked[index].elements() > 0) call.run(checked[index].params(data[index], result));
  }
  return result;
}

}  // namespace

TR_OP(strided_copy, "(Tensor[] sources, Tensor[] plans, SymInt size, bool swapped) -> Tensor")

}  // namespace torchragged
