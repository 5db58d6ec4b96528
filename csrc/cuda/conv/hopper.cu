// The forward pass and the input gradient with wgmma, on request.
#include "cuda/conv/gemm.cuh"
#include "cuda/conv/wgmma.cuh"

namespace torchragged::conv {

bool try_wgmma(Context& context, const Pass& pass) {
  const Dtype dtype = pass.layer.dtype;
  if (context.option("wgmma") == 0 || !is_narrow(dtype) || pass.output.group_channels < 64 ||
      reads_by_element(context, pass, kPackSize<Half>) || !current_card(context).has_wgmma) {
    return false;
  }
  using Choices = Tiles<Tiling<128, 256, 128, 16, 256, 4, 1>, Tiling<128, 128, 128, 16, 128, 3, 2>,
                        Tiling<128, 64, 128, 16, 64, 4, 2>>;
  const auto run = [&]<class Cores>(Cores) {
    if (pass.input_grad) {
      run_window_gemm<Kind::kInputGrad, Cores>(context, pass, Choices{});
    } else {
      run_window_gemm<Kind::kForward, Cores>(context, pass, Choices{});
    }
  };
  dtype == Dtype::kFloat16 ? run(WarpgroupCores<Half>{}) : run(WarpgroupCores<BFloat16>{});
  return true;
}

}  // namespace torchragged::conv
