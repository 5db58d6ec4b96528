// Layers with 1 to 4 input channels in a group. A pixel is one copy of 4 channels through L1, so a
// step of the product covers 4 or 8 taps. Their input gradient is in few_outputs.cu.
#include "cuda/conv/gemm.cuh"
#include "cuda/conv/weight_gemm.cuh"

namespace torchragged::conv {
namespace {

// Calls run(Cores{}) if the layer is a stem on tensor cores.
template <class Run>
bool with_stem_cores(const ConvLayer& layer, const Run& run) {
  bool served = false;
  if (layer.in_channels / layer.groups > kStemChannels) return false;
  dispatch_cores(layer.dtype, layer.allow_tf32, [&]<class Cores>(Cores cores) {
    if constexpr (std::is_same_v<Cores, TensorCores<typename Cores::Element>>) {
      run(cores);
      served = true;
    }
  });
  return served;
}

}  // namespace

bool try_stem(Context& context, const Pass& pass) {
  return !pass.input_grad && with_stem_cores(pass.layer, [&]<class Cores>(Cores) {
    constexpr Kind kKind = Kind::kStemForward;
    if (reads_by_element(context, pass, kStemChannels)) {
      run_window_gemm<kKind, Cores, true>(context, pass, Tiles<RoomyTile128x64, Tile128x32>{});
    } else {
      run_window_gemm<kKind, Cores>(context, pass, Tiles<Tile128x64, Tile128x32>{});
    }
  });
}

bool try_stem(Context& context, const ConvWeightGrad& p) {
  // A 7x7 stem has 196 columns and a 3x3 one 36.
  using Choices = Tiles<Tiling<64, 128, 64, 32, 64, 4, 2>, Tiling<32, 64, 64, 16, 32, 4, 4>>;
  return with_stem_cores(p.layer, [&]<class Cores>(Cores) {
    run_weight_gemm<Input::kStem, Cores>(context, p, Choices{});
  });
}

}  // namespace torchragged::conv
