// Chooses the kernels for a convolution. They are in conv/.
#include <optional>
#include <span>

#include "cuda/conv/passes.h"

namespace torchragged {
namespace conv {
namespace {

// With one channel a group on either side, nearly all of a tile would be padding.
bool is_matrix_product(const ConvLayer& layer) {
  const Window& window = layer.window;
  return std::max({window.z.kernel, window.y.kernel, window.x.kernel}) <= kMaxGatherKernel &&
         (layer.groups == 1 || std::min(layer.in_channels, layer.out_channels) > layer.groups);
}

// A window that is flat in z takes each slice of a volume as an image, which has more kernels.
class Slices {
 public:
  Slices(Context& context, ConvLayer& layer) {
    const WindowAxis& z = layer.window.z;
    if (!layer.volumes || z.kernel > 1 || z.stride > 1 || z.before != 0 || z.after != 0) return;
    int64_t count = 0;
    for (const Image& volume : std::span(layer.source.host, layer.source.count))
      count += volume.depth();
    if (count > kMaxImages) return;
    layer.source = cut(context, layer.source, source_);
    layer.target = cut(context, layer.target, target_);
    layer.volumes = false;
  }

 private:
  static Geometry cut(Context& context, const Geometry& volumes, std::vector<Image>& table) {
    for (const Image& volume : std::span(volumes.host, volumes.count)) {
      const int plane = volume.height * volume.width;
      for (int done = 0; done < volume.pixels; done += plane) {
        table.push_back({volume.height, volume.width, volume.offset + done, plane});
      }
    }
    const auto count = static_cast<int>(table.size());
    table.push_back(volumes.host[volumes.count]);
    return {context.upload(table.data(), count + 1), table.data(), count, volumes.pixels};
  }

  std::vector<Image> source_, target_;
};

void run(Context& context, Pass pass) {
  std::optional<Slices> slices;
  if (!pass.output.pooled) slices.emplace(context, pass.layer);
  if (try_depthwise(context, pass)) return context.note("depthwise");
  if (!is_matrix_product(pass.layer)) {
    context.note("plain loops");
    return run_direct(context, pass);
  }
  if (!pass.layer.volumes) {
    if (try_stem(context, pass)) return context.note("stem");
    if (try_few_outputs(context, pass)) return context.note("few outputs");
    // The batch decides the tile. Every tile runs the same mma.sync, but a wgmma of its own shape.
    if (!context.option("exact") && try_wgmma(context, pass)) return context.note("wgmma");
  }
  context.note("matrix product");
  if (pass.layer.volumes) return run_volume_gemm(context, pass);
  pass.input_grad ? run_input_grad_gemm(context, pass) : run_forward_gemm(context, pass);
}

void run_weight_grad(Context& context, ConvWeightGrad p) {
  const Slices slices(context, p.layer);
  if (try_depthwise(context, p)) return context.note("depthwise");
  if (!is_matrix_product(p.layer)) {
    context.note("plain loops");
    return run_direct(context, p);
  }
  if (!p.layer.volumes && try_stem(context, p)) return context.note("stem");
  context.note("matrix product");
  p.layer.volumes ? run_volume_gemm(context, p) : run_weight_grad_gemm(context, p);
}

void run_forward(Context& context, const ConvForward& p, bool pooled) {
  const int channels = p.layer.out_channels;
  run(context, {.layer = p.layer,
                .input_grad = false,
                .source = p.input,
                .weight = p.weight,
                .output = {.bias = p.bias,
                           .residual = p.residual,
                           .data = p.output,
                           .activation = p.activation,
                           .channels = channels,
                           .group_channels = channels / p.layer.groups,
                           .pooled = pooled}});
}

}  // namespace
}  // namespace conv

TR_KERNEL(ConvForward) { conv::run_forward(context, p, false); }

TR_KERNEL(ConvAveragePool) { conv::run_forward(context, p.forward, true); }

TR_KERNEL(ConvInputGrad) {
  const int channels = p.layer.in_channels;
  conv::run(context, {.layer = p.layer,
                      .input_grad = true,
                      .source = p.output_grad,
                      .weight = p.weight,
                      .output = {.bias = p.bias,
                                 .residual = nullptr,
                                 .data = p.input_grad,
                                 .activation = Activation::kNone,
                                 .channels = channels,
                                 .group_channels = channels / p.layer.groups,
                                 .pooled = false}});
}

TR_KERNEL(ConvWeightGrad) { conv::run_weight_grad(context, p); }

}  // namespace torchragged
