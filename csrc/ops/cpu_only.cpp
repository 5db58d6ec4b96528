// Ops that stand in for kernels of torch's that are slow on [P, C] on the CPU.
#include "common/narrow_softmax.h"
#include "common/prelu.h"
#include "ops/call.h"

namespace torchragged {
namespace {

void check_operand(const Call& call) {
  call.check(call.dtype() == Dtype::kFloat32, "takes float32 only");
}

// With `grad`, x is the softmax's result, and this gives the gradient of its input.
Tensor narrow_softmax(const Tensor& x, const OptionalTensor& grad, bool logarithm) {
  Call call("narrow_softmax", x);
  const int32_t channels = call.channels();
  check_operand(call);
  call.check(channels <= NarrowSoftmax::kMostChannels, "expected at most ",
             NarrowSoftmax::kMostChannels, " channels, got ", channels);
  const Ints shape = {x.size(0), channels};
  Tensor output = call.allocate(shape);
  call.run(NarrowSoftmax{.rows = x.size(0),
                         .channels = channels,
                         .logarithm = logarithm,
                         .input = static_cast<const float*>(call.read_main_operand()),
                         .grad = static_cast<const float*>(call.read("grad", grad, shape)),
                         .output = static_cast<float*>(output.data_ptr())});
  return output;
}

// With `grad`, this gives x's gradient, and rows that add up to the slopes'.
std::tuple<Tensor, Tensor> prelu(const Tensor& x, const Tensor& slopes,
                                 const OptionalTensor& grad) {
  Call call("prelu", x);
  check_operand(call);
  const Ints shape = {x.size(0), x.size(1)};
  Tensor output = call.allocate(shape);
  Prelu params{.rows = x.size(0),
               .channels = x.size(1),
               .input = static_cast<const float*>(call.read_main_operand()),
               .slopes = static_cast<const float*>(call.read("slopes", slopes, {x.size(1)})),
               .grad = static_cast<const float*>(call.read("grad", grad, shape)),
               .output = static_cast<float*>(output.data_ptr()),
               .shares = nullptr};
  Tensor shares = call.allocate({grad ? params.chunks() : 0, x.size(1)}, ScalarType::Double);
  params.shares = static_cast<double*>(shares.data_ptr());
  call.run(params);
  return {output, shares};
}

}  // namespace

TR_CPU_OP(narrow_softmax, "(Tensor x, Tensor? grad, bool logarithm) -> Tensor")
TR_CPU_OP(prelu, "(Tensor x, Tensor slopes, Tensor? grad) -> (Tensor, Tensor)")

}  // namespace torchragged
