// The three matrix products for volumes. They have fewer tiles than images, to keep the build
// short.
#include "cuda/conv/gemm.cuh"
#include "cuda/conv/weight_gemm.cuh"

namespace torchragged::conv {

void run_volume_gemm(Context& context, const Pass& pass) {
  dispatch_cores(pass.layer.dtype, pass.layer.allow_tf32, [&]<class Cores>(Cores) {
    using T = typename Cores::Element;
    const auto run = [&](auto choices) {
      pass.input_grad ? run_window_gemm<Kind::kVolumeInputGrad, Cores>(context, pass, choices)
                      : run_window_gemm<Kind::kVolumeForward, Cores>(context, pass, choices);
    };
    using Narrow = Tiling<128, 32, 64, 32, 32, 3, 2>;
    if constexpr (sizeof(T) == 8) {
      run(Tiles<DoubleTile>{});
    } else if constexpr (std::is_same_v<Cores, PlainCores<float>>) {
      run(Tiles<Narrow>{});
    } else {
      run(Tiles<RoomyTile128x64, Narrow>{});
    }
  });
}

void run_volume_gemm(Context& context, const ConvWeightGrad& p) {
  dispatch_cores(p.layer.dtype, p.layer.allow_tf32, [&]<class Cores>(Cores) {
    using T = typename Cores::Element;
    const auto run = [&](auto choices) {
      run_weight_gemm<Input::kVolumes, Cores>(context, p, choices);
    };
    using Low = Tiling<32, 128, 64, 32, 32, 4, 2>;
    if constexpr (sizeof(T) == 8) {
      run(Tiles<DoubleTile>{});
    } else if constexpr (std::is_same_v<Cores, PlainCores<float>>) {
      run(Tiles<Low>{});
    } else {
      run(Tiles<Tiling<64, 128, 64, 32, 64, 4, 2>, Low>{});
    }
  });
}

}  // namespace torchragged::conv
