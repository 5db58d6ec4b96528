// Lists the rows of volumes for the loops of taps.h.
#include "common/volume.h"

#include "cpu/taps.h"

namespace torchragged {

// Multiplies out a list of slices and one of rows, which is quicker than working out each tap.
template <class A>
void stack_lists(const AxisTaps<A>& z, const AxisTaps<A>& y, const Slices& slices, Band band,
                 AxisTaps<A>& list) {
  list.starts.resize(slices.out_depth * slices.out_height + 1);
  list.first = band.begin;
  int64_t count = list.starts[band.begin] = 0;
  int32_t slice = band.begin / slices.out_height, row = band.begin % slices.out_height;
  for (int32_t o = band.begin; o < band.end; ++o) {
    const int64_t end = count + (z.end(slice) - z.begin(slice)) * (y.end(row) - y.begin(row));
    if (end > std::ssize(list.taps)) list.taps.resize(2 * end);
    Tap<A>* tap = list.taps.data() + count;
    for (const Tap<A>* outer = z.begin(slice); outer != z.end(slice); ++outer) {
      for (const Tap<A>* inner = y.begin(row); inner != y.end(row); ++inner) {
        *tap++ = {outer->index * slices.in_height + inner->index, outer->weight * inner->weight};
      }
    }
    count = list.starts[o + 1] = end;
    if (++row == slices.out_height) {
      row = 0;
      ++slice;
    }
  }
}

template <class A, class Map>
Lister<AxisTaps<A>> tap_lister(const Stacked<Map>& map) {
  const auto fill = [&map](int32_t volume, int dimension, int32_t in, int32_t out, Band band,
                           AxisTaps<A>& list) {
    if (dimension == 1) return list_taps(map.axis(volume, 1, in, out), out, band, list);
    const auto rows = map.rows(volume);
    const int32_t height = rows.slices.out_height;
    const Band depths{band.begin / height, ceil_div(band.end, height)};
    const bool in_one_slice = depths.end - depths.begin == 1;
    const int32_t top = in_one_slice ? band.begin % height : 0;
    AxisTaps<A> z, y;
    list_taps(rows.z, rows.slices.out_depth, depths, z);
    list_taps(rows.y, height, {top, in_one_slice ? top + band.end - band.begin : height}, y);
    stack_lists(z, y, rows.slices, band, list);
  };
  return {fill, true};
}

template <class Map>
void copy_taps(Context& context, const Mapping& mapping, const AnyElement& fill,
               const Stacked<Map>& map) {
  const auto lister = [&](int32_t volume, int dimension, int32_t in, int32_t out, Band band,
                          std::vector<int32_t>& sources) {
    if (dimension == 0) return list_sources(map.rows(volume), out, band, sources);
    list_sources(map.axis(volume, 1, in, out), out, band, sources);
  };
  copy_listed(context, mapping, fill, {lister, true});
}

}  // namespace torchragged

// The kernels come after the loops that they run on.
#include "common/volume_kernels.h"
