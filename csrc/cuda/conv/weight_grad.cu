#include "cuda/conv/weight_gemm.cuh"

namespace torchragged::conv {

void run_weight_grad_gemm(Context& context, const ConvWeightGrad& p) {
  // Rows, columns, bytes a step; a warp's rows and columns; stages; resident blocks.
  using Tile128x128 = Tiling<128, 128, 64, 64, 64, 4, 2>;
  using Tile64x192 = Tiling<64, 192, 64, 32, 96, 4, 2>;  // 3x3 taps of 64 channels are 3 x 192.
  using Tile64x64 = Tiling<64, 64, 64, 32, 32, 4, 3>;
  using Tile32x128 = Tiling<32, 128, 64, 32, 32, 4, 3>;
  dispatch_cores(p.layer.dtype, p.layer.allow_tf32, [&]<class Cores>(Cores) {
    const auto run = [&](auto choices) {
      run_weight_gemm<Input::kImages, Cores>(context, p, choices);
    };
    if constexpr (sizeof(typename Cores::Element) == 2) {
      run(Tiles<Tile128x128, Tile64x192, Tile64x64, Tile32x128>{});
    } else if constexpr (std::is_same_v<Cores, TensorCores<float>>) {
      run(Tiles<Tile128x128, Tiling<64, 128, 64, 32, 64, 4, 2>, Tile32x128>{});
    } else if constexpr (std::is_same_v<Cores, PlainCores<float>>) {
      run(Tiles<Tiling<64, 128, 64, 64, 32, 3, 2>, Tile32x128>{});
    } else {
      run(Tiles<Tiling<64, 64, 128, 32, 32, 3, 2>>{});
    }
  });
}

}  // namespace torchragged::conv
