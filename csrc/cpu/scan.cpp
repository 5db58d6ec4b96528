#include "common/scan.h"

#include <algorithm>

#include "cpu/spans.h"

namespace torchragged {
namespace {

constexpr int64_t kWidestStrip = 256, kNarrowestStrip = 16;

// Scans `width` channels of one segment. The next row lies `step` elements on.
template <class Rule>
void scan_strip(const typename Rule::Input* __restrict input,
                typename Rule::Output* __restrict output, int64_t rows, int64_t width,
                int64_t step) {
  if (width == 1) {  // The state stays in a register.
    auto state = Rule::identity();
    for (int64_t row = 0; row < rows; ++row) {
      state = Rule::join(state, Rule::lift(input[row * step], row));
      output[row * step] = Rule::emit(state);
    }
    return;
  }
  typename Rule::State states[kWidestStrip];
  std::fill_n(states, width, Rule::identity());
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t channel = 0; channel < width; ++channel) {
      states[channel] = Rule::join(states[channel], Rule::lift(input[row * step + channel], row));
      output[row * step + channel] = Rule::emit(states[channel]);
    }
  }
}

// One thread scans a whole strip, in order, so the result does not depend on the thread count.
template <class Rule>
void scan(Context& context, const Scan& p) {
  const int64_t channels = p.channels;
  const int64_t sharers = ceil_div<int64_t>(context.threads(), p.segments);
  const int64_t width =
      std::min(ceil_div(channels, sharers * kNarrowestStrip) * kNarrowestStrip, kWidestStrip);
  const auto* input = static_cast<const typename Rule::Input*>(p.input);
  auto* output = static_cast<typename Rule::Output*>(p.output);
  context.parallel_for(p.rows * channels, kElementsPerThread, [&](int64_t begin, int64_t end) {
    const int64_t* start = std::upper_bound(p.starts, p.starts + p.segments, begin / channels) - 1;
    for (; *start * channels < end; ++start) {
      const int64_t rows = start[1] - start[0];
      for (int64_t channel = 0; channel < channels; channel += width) {
        const int64_t count = std::min(width, channels - channel);
        // With the strips laid end to end, each goes to the thread whose share holds its middle.
        const int64_t middle = *start * channels + channel * rows + count * rows / 2;
        if (middle < begin || middle >= end) continue;
        const int64_t first = (p.reversed ? start[1] - 1 : start[0]) * channels + channel;
        scan_strip<Rule>(input + first, output + first, rows, count,
                         p.reversed ? -channels : channels);
      }
    }
  });
}

}  // namespace

TR_KERNEL(Scan) {
  dispatch_rule<double>(p, [&]<class Rule>(Rule) { scan<Rule>(context, p); });
}

}  // namespace torchragged
