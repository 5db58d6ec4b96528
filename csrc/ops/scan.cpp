#include "common/scan.h"

#include "ops/call.h"

namespace torchragged {
namespace {

// The first row of each segment that has one, then `rows`.
Ints segment_starts(const Call& call, const Tensor& lengths, int64_t rows) {
  call.check(lengths.defined() && lengths.is_cpu() && lengths.scalar_type() == ScalarType::Long &&
                 lengths.dim() == 1,
             "lengths must be an int64 CPU tensor of shape [segments]");
  const auto* length = static_cast<const int64_t*>(lengths.const_data_ptr());
  const int64_t count = lengths.size(0), stride = lengths.stride(0);
  Ints starts{0};
  starts.reserve(std::min(count, rows) + 1);
  for (int64_t index = 0; index < count; ++index) {
    const int64_t next = length[index * stride];
    call.check(next >= 0, "segment ", index, " has the negative length ", next);
    call.check(next <= rows - starts.back(), "the lengths add up to more than ", rows, " rows");
    if (next > 0) starts.push_back(starts.back() + next);
  }
  call.check(starts.back() == rows, "the lengths add up to ", starts.back(), " rows, not ", rows);
  return starts;
}

Tensor run_scan(const char* op, const Tensor& x, const Tensor& lengths, ScanKind kind,
                bool reversed) {
  Call call(op, x, Items::kLines);
  const bool integers = x.scalar_type() == ScalarType::Long && kind != ScanKind::kLogSumExp;
  const Dtype dtype = integers ? Dtype::kFloat64 : call.dtype();
  const Ints starts = segment_starts(call, lengths, x.size(0));
  const bool indices = kind == ScanKind::kHighest || kind == ScanKind::kLowest;
  Tensor output =
      call.allocate({x.size(0), x.size(1)}, indices ? ScalarType::Long : x.scalar_type());
  if (x.numel() == 0) return output;
  call.run(Scan{.kind = kind,
                .reversed = reversed,
                .integers = integers,
                .dtype = dtype,
                .input = call.read("x", x, {x.size(0), x.size(1)}),
                .output = output.mutable_data_ptr(),
                .rows = x.size(0),
                .channels = call.channels(),
                .segments = std::ssize(starts) - 1,
                .starts = starts.data()});
  return output;
}

// The reversed scans serve the gradients.
Tensor cumsum(const Tensor& x, const Tensor& lengths, bool reversed) {
  return run_scan("cumsum", x, lengths, ScanKind::kSum, reversed);
}

Tensor cumprod(const Tensor& x, const Tensor& lengths) {
  return run_scan("cumprod", x, lengths, ScanKind::kProduct, false);
}

Tensor logcumsumexp(const Tensor& x, const Tensor& lengths, bool reversed) {
  return run_scan("logcumsumexp", x, lengths, ScanKind::kLogSumExp, reversed);
}

Tensor running_extreme(const Tensor& x, const Tensor& lengths, bool highest) {
  return run_scan("running_extreme", x, lengths, highest ? ScanKind::kHighest : ScanKind::kLowest,
                  false);
}

}  // namespace

TR_OP(cumsum, "(Tensor x, Tensor lengths, bool reversed) -> Tensor")
TR_OP(cumprod, "(Tensor x, Tensor lengths) -> Tensor")
TR_OP(logcumsumexp, "(Tensor x, Tensor lengths, bool reversed) -> Tensor")
TR_OP(running_extreme, "(Tensor x, Tensor lengths, bool highest) -> Tensor")

}  // namespace torchragged
