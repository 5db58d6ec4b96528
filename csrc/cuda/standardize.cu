#include <vector>

#include "common/standardize.h"
#include "cuda/rows.cuh"

namespace torchragged {
namespace {

// A thread makes 16 bytes of output. Packs run across pixels, so any channel count fills them.
template <class In, class Out>
__global__ void standardize_kernel(const In* x, Out* output,
                                   const ChannelConstants<Accumulator<Out>>* constants,
                                   int64_t elements, int32_t channels, bool aligned) {
  constexpr int kCount = kPackSize<Out>;
  const int64_t start = (int64_t{blockIdx.x} * kRowThreads + threadIdx.x) * kCount;
  auto channel = static_cast<int32_t>(start % channels);
  const auto next = [&](In value) {
    const auto [center, scale] = load_global(constants + channel);
    channel = channel + 1 == channels ? 0 : channel + 1;
    return standardized<Out>(value, center, scale);
  };
  if (aligned && start + kCount <= elements) {
    const Pack<In, kCount> values = load_pack<kCount>(x + start);
    Pack<Out, kCount> results;
#pragma unroll
    for (int index = 0; index < kCount; ++index) results[index] = next(values[index]);
    store_pack(output + start, results);
    return;
  }
  for (int64_t index = start; index < start + kCount && index < elements; ++index) {
    store_global(output + index, next(load_global(x + index)));
  }
}

template <class In, class Out>
void standardize(Context& context, const Standardize& p, const In* x, Out* output) {
  using A = Accumulator<Out>;
  std::vector<ChannelConstants<A>> constants(p.channels);
  for (int32_t channel = 0; channel < p.channels; ++channel) {
    constants[channel] = {static_cast<A>(p.center[channel]), static_cast<A>(p.scale[channel])};
  }
  const int64_t blocks = ceil_div(p.elements, int64_t{kRowThreads} * kPackSize<Out>);
  launch<standardize_kernel<In, Out>>(context, {{blocks}, kRowThreads}, x, output,
                                      context.upload(constants.data(), p.channels), p.elements,
                                      p.channels, all_aligned(x, output));
}

}  // namespace

TR_KERNEL(Standardize) {
  dispatch_operands(p, [&](const auto* x, auto* output) { standardize(context, p, x, output); });
}

}  // namespace torchragged
