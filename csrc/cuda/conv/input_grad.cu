#include "cuda/conv/gemm.cuh"

namespace torchragged::conv {

void run_input_grad_gemm(Context& context, const Pass& pass) {
  run_general_gemm<Kind::kInputGrad>(context, pass);
}

}  // namespace torchragged::conv
