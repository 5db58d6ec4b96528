#include "common/standardize.h"

#include <vector>

#include "cpu/spans.h"

namespace torchragged {
namespace {

// Runs over lines of many pixels with the constants repeated to match, so that the inner loop
// fills its vectors whatever the channel count.
template <class In, class Out>
void standardize(Context& context, const Standardize& p, const In* x, Out* output) {
  using A = Accumulator<Out>;
  const int64_t line = int64_t{p.channels} * (p.channels < 64 ? 128 : 1);
  std::vector<A> centers(line), scales(line);
  for (int64_t column = 0; column < line; ++column) {
    centers[column] = static_cast<A>(p.center[column % p.channels]);
    scales[column] = static_cast<A>(p.scale[column % p.channels]);
  }
  const auto run_lines = [&](int64_t begin, int64_t end) {
    const A *center = centers.data(), *scale = scales.data();
    for (int64_t start = begin * line; start < end * line; start += line) {
      const In* source = x + start;
      Out* target = output + start;
      const int64_t width = std::min(line, p.elements - start);
#pragma GCC ivdep
      for (int64_t column = 0; column < width; ++column) {
        target[column] = standardized<Out>(source[column], center[column], scale[column]);
      }
    }
  };
  context.parallel_for(ceil_div(p.elements, line), row_grain(line), run_lines);
}

}  // namespace

TR_KERNEL(Standardize) {
  dispatch_operands(p, [&](const auto* x, auto* output) { standardize(context, p, x, output); });
}

}  // namespace torchragged
