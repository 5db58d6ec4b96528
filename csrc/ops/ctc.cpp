#include "common/ctc.h"

#include <tuple>

#include "ops/call.h"

namespace torchragged {
namespace {

constexpr int64_t kMaxTable = int64_t{1} << 40;

// `spans` has each item's steps, its first label among the flat `targets`, and its labels. Gives
// the losses, and each one's gradient in its item's rows, which is empty unless `training`.
std::tuple<Tensor, Tensor> ctc(const Tensor& log_probs, const Tensor& sizes, const Tensor& targets,
                               const Tensor& spans, int64_t blank, bool training) {
  Call call("ctc_loss", log_probs, Items::kLines);
  call.check(!is_narrow(call.dtype()), "expected dtype float32 or float64");
  const int64_t rows = log_probs.size(0), classes = call.channels();
  call.check(blank >= 0 && blank < classes, "blank must be in label range");
  const Geometry geometry = call.geometry(sizes, rows);
  call.check(spans.defined() && spans.is_cpu() && spans.scalar_type() == ScalarType::Long &&
                 spans.dim() == 2 && spans.size(0) == geometry.count && spans.size(1) == 3 &&
                 spans.is_contiguous(),
             "spans must be a contiguous int64 CPU tensor of shape [items, 3]");
  call.check(targets.defined(), "targets is missing");
  const auto* labels = static_cast<const int64_t*>(
      call.read("targets", targets, {targets.numel()}, ScalarType::Long));
  std::vector<CtcItem> items(geometry.count);
  const auto* span = static_cast<const int64_t*>(spans.const_data_ptr());
  int64_t table_size = 0;
  for (int32_t index = 0; index < geometry.count; ++index, span += 3) {
    const Image& place = geometry.host[index];
    const CtcItem item{.first_row = place.offset,
                       .steps = span[0],
                       .first_label = span[1],
                       .labels = span[2],
                       .table = table_size};
    call.check(item.steps >= 0 && item.steps <= place.pixels, "image ", index, " has ",
               place.pixels, " steps, but its input length is ", item.steps);
    call.check(item.first_label >= 0 && item.labels >= 0 && item.labels <= kMaxPixels &&
                   item.labels <= targets.numel() - item.first_label,
               "the target of image ", index, " lies outside the targets");
    for (int64_t k = 0; targets.is_cpu() && k < item.labels; ++k) {
      const int64_t label = labels[item.first_label + k];
      call.check(label >= 0 && label < classes, "the target of image ", index, " has the label ",
                 label, ", but there are ", classes, " classes");
    }
    table_size += item.steps * item.states();
    call.check(table_size <= kMaxTable, "image ", index, " has too many steps and labels");
    items[index] = item;
  }
  Tensor losses = call.allocate({geometry.count});
  Tensor gradient = call.allocate({rows, training ? classes : 0});
  if (items.empty()) return {losses, gradient};
  call.run(Ctc{.geometry = geometry,
               .dtype = call.dtype(),
               .classes = classes,
               .blank = blank,
               .table_size = table_size,
               .items = call.upload(items.data(), geometry.count),
               .log_probs = call.read_main_operand(),
               .targets = labels,
               .losses = losses.mutable_data_ptr(),
               .gradient = gradient.numel() > 0 ? gradient.mutable_data_ptr() : nullptr});
  return {losses, gradient};
}

}  // namespace

TR_OP(ctc,
      "(Tensor log_probs, Tensor sizes, Tensor targets, Tensor spans, int blank, bool training) "
      "-> (Tensor, Tensor)")

}  // namespace torchragged
