// Vectors run across neighbouring lines. Where those are too few, several positions along the side
// fill a vector, and are folded at the end. A line's result depends on nothing outside its item.
#include "common/along_side.h"

#include <span>

#include "common/activation.h"
#include "cpu/spans.h"

namespace torchragged {
namespace {

constexpr int64_t kMostLines = 1024, kLeastStep = 48, kFloatBytes = sizeof(float);

// `width` neighbouring lines, whose elements lie `stride` apart.
struct AnyLines {
  AnyLines(int64_t length, int64_t width, int64_t stride) : width(width), stride(stride) {
    while (width == stride && fold * width < kLeastStep && 4 * fold <= length) fold *= 2;
  }

  int64_t width, stride, fold = 1;
};

// Constants halve the time of a row of grey or coloured pixels. The loops over their slots must not
// unroll, or comparisons become branches.
template <int64_t kWidth>
struct FewLines {
  static constexpr int64_t width = kWidth, stride = kWidth, fold = 16;
};

template <class Lines>
class Bundle {
 public:
  Bundle(int64_t length, Lines lines) : length_(length), lines_(lines) {}

  // Calls body(element, slot). A line has a slot for each position that is folded into it.
  // `unread` is an operand that is not in the cache yet.
  template <class Body>
  TR_HD void each(const Body& body, const float* unread = nullptr) const {
    const int64_t ahead =
        lines_.width == lines_.stride ? kPrefetchBytes : lines_.stride * kFloatBytes;
    const auto step = [&](int64_t start, int64_t count) __attribute__((always_inline)) {
      if (unread) prefetch(unread, start * kFloatBytes + ahead, count * kFloatBytes);
#pragma GCC ivdep
#pragma GCC unroll 1
      for (int64_t slot = 0; slot < count; ++slot) body(start + slot, slot);
    };
    int64_t position = 0;
    for (; position + lines_.fold <= length_; position += lines_.fold)
      step(position * lines_.stride, lines_.fold * lines_.width);
    step(position * lines_.stride, (length_ - position) * lines_.width);
  }

  // Leaves each line's result in its first slot.
  template <class T, class Term, class Merge>
  TR_HD void reduce(T* slots, T initial, const Term& term, const Merge& merge,
                    const float* unread) const {
    std::fill_n(slots, lines_.fold * lines_.width, initial);
    each([&](int64_t at, int64_t slot) { slots[slot] = merge(slots[slot], term(at, slot)); },
         unread);
    for (int64_t half = lines_.fold * lines_.width / 2; half >= lines_.width; half /= 2) {
#pragma GCC ivdep
#pragma GCC unroll 1
      for (int64_t slot = 0; slot < half; ++slot)
        slots[slot] = merge(slots[slot], slots[half + slot]);
    }
  }

  // Gives all slots of each line its value.
  template <class Value>
  TR_HD void spread(float* slots, const Value& value) const {
    for (int64_t line = 0; line < lines_.width; ++line)
      slots[line] = static_cast<float>(value(line));
    for (int64_t half = lines_.width; half < lines_.fold * lines_.width; half *= 2)
      std::copy_n(slots, half, slots + half);
  }

  int64_t length() const { return length_; }
  int64_t width() const { return lines_.width; }

 private:
  int64_t length_;
  Lines lines_;
};

class Worker {
 public:
  explicit Worker(const AlongSide& params) : p_(params) {}

  // The bundle starts at `whole` in the items, and at `reduced` in their reductions.
  void run(const auto& bundle, int64_t whole, int64_t reduced) {
    const bool averages = p_.work == SideWork::kMean || p_.work == SideWork::kSpreadMean;
    const double divisor = averages ? static_cast<double>(bundle.length()) : 1;
    switch (p_.work) {
      case SideWork::kSum:
      case SideWork::kMean:
        return sum(bundle, p_.input + whole, divisor, p_.output + reduced);
      case SideWork::kSpreadSum:
      case SideWork::kSpreadMean:
        return spread(bundle, p_.input + reduced, divisor, p_.output + whole);
      case SideWork::kMax:
      case SideWork::kMin:
        find_extremes(bundle, p_.input + whole, p_.work == SideWork::kMax);
        if (p_.grad) return share(bundle, p_.input + whole, p_.grad + reduced, p_.output + whole);
        std::copy_n(extremes_, bundle.width(), p_.output + reduced);
        return;
      default:
        if (!p_.grad) return softmax(bundle, p_.input + whole, p_.output + whole);
        return softmax_back(bundle, p_.input + whole, p_.grad + whole, p_.output + whole);
    }
  }

 private:
  template <class Term>
  TR_HD void add_up(const auto& bundle, const Term& term, const float* unread = nullptr) {
    bundle.reduce(sums_, 0., term, [](double a, double b) { return a + b; }, unread);
  }

  void sum(const auto& bundle, const float* x, double divisor, float* y) {
    add_up(bundle, [&](int64_t at, int64_t) { return x[at]; }, x);
    for (int64_t line = 0; line < bundle.width(); ++line)
      y[line] = static_cast<float>(sums_[line] / divisor);
  }

  void spread(const auto& bundle, const float* x, double divisor, float* y) {
    bundle.spread(values_, [&](int64_t line) { return x[line] / divisor; });
    bundle.each([&](int64_t at, int64_t slot) { y[at] = values_[slot]; });
  }

  void find_extremes(const auto& bundle, const float* x, bool highest) {
    const auto term = [&](int64_t at, int64_t) { return x[at]; };
    const auto higher = [](float a, float b) { return (b > a) | std::isnan(b) ? b : a; };
    const auto lower = [](float a, float b) { return (b < a) | std::isnan(b) ? b : a; };
    if (highest) {
      bundle.reduce(extremes_, -INFINITY, term, higher, x);
    } else {
      bundle.reduce(extremes_, INFINITY, term, lower, x);
    }
    bundle.spread(extremes_, [&](int64_t line) { return extremes_[line]; });
  }

  // Ties share the gradient. A NaN ties with nothing, which makes it NaN throughout, as in torch.
  void share(const auto& bundle, const float* x, const float* grad, float* y) {
    const auto ties = [&](int64_t at, int64_t slot) { return x[at] == extremes_[slot] ? 1.f : 0; };
    add_up(bundle, ties);
    bundle.spread(values_, [&](int64_t line) { return grad[line] / sums_[line]; });
    bundle.each([&](int64_t at, int64_t slot) { y[at] = values_[slot] * ties(at, slot); });
  }

  void softmax(const auto& bundle, const float* x, float* y) {
    find_extremes(bundle, x, true);
    add_up(
        bundle,
        [&](int64_t at, int64_t slot) { return y[at] = exponential(x[at] - extremes_[slot]); }, y);
    if (p_.work == SideWork::kSoftmax) {
      bundle.spread(values_, [&](int64_t line) { return 1 / sums_[line]; });
      bundle.each([&](int64_t at, int64_t slot) { y[at] *= values_[slot]; });
    } else {
      bundle.spread(values_, [&](int64_t line) { return std::log(sums_[line]); });
      bundle.each(
          [&](int64_t at, int64_t slot) { y[at] = x[at] - extremes_[slot] - values_[slot]; });
    }
  }

  void softmax_back(const auto& bundle, const float* y, const float* grad, float* x) {
    const auto total = [&](int64_t line) { return sums_[line]; };
    if (p_.work == SideWork::kSoftmax) {
      add_up(bundle, [&](int64_t at, int64_t) { return grad[at] * y[at]; }, y);
      bundle.spread(values_, total);
      bundle.each([&](int64_t at, int64_t slot) { x[at] = y[at] * (grad[at] - values_[slot]); });
    } else {
      add_up(bundle, [&](int64_t at, int64_t) { return grad[at]; }, grad);
      bundle.spread(values_, total);
      bundle.each(
          [&](int64_t at, int64_t slot) { x[at] = grad[at] - exponential(y[at]) * values_[slot]; });
    }
  }

  const AlongSide& p_;
  alignas(64) double sums_[kMostLines];
  alignas(64) float extremes_[kMostLines], values_[kMostLines];
};

// An item's lines, in bundles.
struct Item {
  Item(const SideSizes& sizes, int64_t channels)
      : width(sizes.inner * channels),
        pieces(ceil_div(width, kMostLines)),
        bundles(sizes.outer * pieces),
        cost(1 + sizes.length * std::min(width, kMostLines)) {}

  int64_t width, pieces, bundles, cost;  // The cost is a bundle's.
};

}  // namespace

// Threads take the bundles that start within equal shares of the cost.
TR_KERNEL(AlongSide) {
  const std::span items(p.items, p.count);
  int64_t total = 0;
  for (const SideSizes& sizes : items) {
    const Item item(sizes, p.channels);
    total += item.bundles * item.cost;
  }
  context.parallel_for(total, kElementsPerThread, [&](int64_t begin, int64_t end) {
    Worker worker(p);
    int64_t spent = 0, whole = 0, reduced = 0;
    for (const SideSizes& sizes : items) {
      if (spent >= end) break;
      const Item item(sizes, p.channels);
      const int64_t first = ceil_div(std::max<int64_t>(begin - spent, 0), item.cost);
      const int64_t last = std::min(ceil_div(end - spent, item.cost), item.bundles);
      for (int64_t index = first; index < last; ++index) {
        const int64_t outer = index / item.pieces, line = index % item.pieces * kMostLines;
        const auto run = [&](auto lines) {
          worker.run(Bundle(sizes.length, lines), whole + outer * sizes.length * item.width + line,
                     reduced + outer * item.width + line);
        };
        if (item.width == 1 && sizes.length >= 16) {
          run(FewLines<1>());
        } else if (item.width == 3 && sizes.length >= 16) {
          run(FewLines<3>());
        } else {
          run(AnyLines(sizes.length, std::min(item.width - line, kMostLines), item.width));
        }
      }
      spent += item.bundles * item.cost;
      whole += sizes.outer * sizes.length * item.width;
      reduced += sizes.outer * item.width;
    }
  });
}

}  // namespace torchragged
