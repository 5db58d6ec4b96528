#include "cuda/conv/gemm.cuh"

namespace torchragged::conv {

void run_forward_gemm(Context& context, const Pass& pass) {
  run_general_gemm<Kind::kForward>(context, pass);
}

}  // namespace torchragged::conv
