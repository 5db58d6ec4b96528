// The CPU loops of common/taps.h.
//
// A thread lists the taps of an image's rows and columns once. The loops read only those lists, so
// they are compiled once for all maps.
#pragma once

#include <functional>
#include <vector>

#include "common/taps.h"

namespace torchragged {

template <class A>
struct Tap {
  int32_t index;
  A weight;

  bool operator==(const Tap&) const = default;
};

template <class A>
struct AxisTaps {
  std::vector<Tap<A>> taps;
  std::vector<int64_t> starts;  // Of each output's taps, and their end.
  int32_t first = 0;            // The first output that is listed.

  const Tap<A>* begin(int32_t o) const { return taps.data() + starts[o]; }
  const Tap<A>* end(int32_t o) const { return taps.data() + starts[o + 1]; }
};

// The outputs of an axis that a list is wanted for. Its other entries are left as they are.
struct Band {
  int32_t begin, end;
};

template <class List>
struct Lister {
  std::function<void(int32_t image, int dimension, int32_t in, int32_t out, Band, List&)> fill;
  bool depends_on_image;
};

template <class A, class Axis>
void list_taps(const Axis& axis, int32_t out, Band band, AxisTaps<A>& list) {
  list.taps.clear();
  list.taps.reserve(int64_t{4} * (band.end - band.begin));
  list.starts.resize(out + 1);
  list.starts[band.begin] = 0;
  list.first = band.begin;
  for (int32_t o = band.begin; o < band.end; ++o) {
    axis.sources(o, Part{}, [&](int32_t i, A weight) { list.taps.push_back({i, weight}); });
    list.starts[o + 1] = static_cast<int64_t>(list.taps.size());
  }
}

template <class Axis>
void list_sources(const Axis& axis, int32_t out, Band band, std::vector<int32_t>& sources) {
  sources.resize(out);
  for (int32_t o = band.begin; o < band.end; ++o) sources[o] = axis.source(o);
}

template <class A, class Map>
Lister<AxisTaps<A>> tap_lister(const Map& map) {
  const auto fill = [&map](int32_t image, int dimension, int32_t in, int32_t out, Band band,
                           AxisTaps<A>& list) {
    list_taps(map.axis(image, dimension, in, out), out, band, list);
  };
  return {fill, map.depends_on_image()};
}

template <class A>
void sum_listed(Context& context, const Mapping& mapping, Dtype dtype,
                const Lister<AxisTaps<A>>& lister);
void copy_listed(Context& context, const Mapping& mapping, const AnyElement& fill,
                 const Lister<std::vector<int32_t>>& lister);
void max_listed(Context& context, const Mapping& mapping, Dtype dtype,
                const Lister<AxisTaps<float>>& lister, int32_t* indices);
void route_listed(Context& context, const Mapping& mapping, Dtype dtype,
                  const Lister<AxisTaps<float>>& lister, const int32_t* indices, bool transposed);

// The transposed route of float32 values, from each index to its pixel.
void scatter_listed(Context& context, const Mapping& mapping, const Lister<AxisTaps<float>>& lister,
                    const int32_t* indices);
bool scattering_is_quicker(const Mapping& mapping, const Lister<AxisTaps<float>>& lister);

template <class A, class Map>
void sum_taps(Context& context, const Mapping& mapping, Dtype dtype, const Map& map) {
  sum_listed<A>(context, mapping, dtype, tap_lister<A>(map));
}

template <class Map>
void copy_taps(Context& context, const Mapping& mapping, const AnyElement& fill, const Map& map) {
  const auto lister = [&](int32_t image, int dimension, int32_t in, int32_t out, Band band,
                          std::vector<int32_t>& sources) {
    list_sources(map.axis(image, dimension, in, out), out, band, sources);
  };
  copy_listed(context, mapping, fill, {lister, map.depends_on_image()});
}

template <class Map>
void max_taps(Context& context, const Mapping& mapping, Dtype dtype, const Map& map,
              int32_t* indices) {
  max_listed(context, mapping, dtype, tap_lister<float>(map), indices);
}

template <bool kTransposed, class Map>
void route_taps(Context& context, const Mapping& mapping, Dtype dtype, const Map& map,
                const int32_t* indices) {
  route_listed(context, mapping, dtype, tap_lister<float>(map), indices, kTransposed);
}

}  // namespace torchragged
