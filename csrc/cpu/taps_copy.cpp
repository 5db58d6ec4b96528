// Copies of pixels of any type, with neighbours that stay neighbours moved in one piece.
#include "cpu/strips.h"

namespace torchragged {
namespace {

// Copies kSize to 2 * kSize bytes in two moves that overlap.
template <int kSize>
TR_HD void copy_ends(char* to, const char* from, int64_t bytes) {
  memcpy(to, from, kSize);
  memcpy(to + bytes - kSize, from + bytes - kSize, kSize);
}

// A call of memcpy costs more than moving a pixel of a few channels, and the string instruction
// that it takes for a row of a few kilobytes is slow to start.
TR_HD void copy_bytes(char* to, const char* from, int64_t bytes) {
  if (bytes > 1 << 16) {
    memcpy(to, from, bytes);
  } else if (bytes >= 32) {
    for (int64_t done = 0; done + 32 < bytes; done += 32) memcpy(to + done, from + done, 32);
    memcpy(to + bytes - 32, from + bytes - 32, 32);
  } else if (bytes >= 16) {
    copy_ends<16>(to, from, bytes);
  } else if (bytes >= 8) {
    copy_ends<8>(to, from, bytes);
  } else if (bytes >= 4) {
    copy_ends<4>(to, from, bytes);
  } else if (bytes >= 2) {
    copy_ends<2>(to, from, bytes);
  } else {
    *to = *from;
  }
}

// The processor's own prefetcher loses track of rows that are read backwards.
template <int64_t kBytes>
void gather_pixels(char* to, const char* from, const int32_t* sources, int32_t first,
                   int32_t last) {
  const bool backwards = sources[last - 1] < sources[first];
  for (int32_t x = first; x < last; ++x) {
    if (kBytes >= 8 && backwards) prefetch(from, kPrefetchBytes + x * kBytes, 1);
    memcpy(to + x * kBytes, from + sources[x] * kBytes, kBytes);
  }
}

// With no list to read, this becomes vector shuffles.
template <class Pixel>
void reverse_pixels(char* __restrict to, const char* __restrict from_last, int64_t count) {
  constexpr int64_t kBytes = sizeof(Pixel);
  prefetch(from_last, kPrefetchBytes, std::min(count * kBytes, kPrefetchBytes));
  for (int64_t x = 0; x < count; ++x) memcpy(to + x * kBytes, from_last - x * kBytes, kBytes);
}

// For pixels of kSize to 2 * kSize bytes, such as three channels.
template <int kSize>
void gather_odd_pixels(char* to, const char* from, const int32_t* sources, int32_t first,
                       int32_t last, int64_t bytes) {
  const bool backwards = sources[last - 1] < sources[first];
#pragma GCC unroll 4
  for (int32_t x = first; x < last; ++x) {
    if (kSize >= 8 && backwards) prefetch(from, kPrefetchBytes + x * bytes, 1);
    copy_ends<kSize>(to + x * bytes, from + sources[x] * bytes, bytes);
  }
}

class CopyWorker {
 public:
  CopyWorker(const Mapping& mapping, const AnyElement& fill)
      : mapping_(mapping), pixel_bytes_(int64_t{mapping.channels} * fill.size) {
    for (int start = 0; start < kFillBytes; start += fill.size) {
      memcpy(fill_ + start, fill.bytes, fill.size);
    }
  }

  struct Plan : std::vector<int32_t> {
    std::vector<int32_t> run_ends;  // Where the run of neighbours, or of fill, that holds x ends.
    bool scattered = false;         // Whether runs are short, and none is of fill.
    bool mirrored = false;          // Whether each source is the one before the last.
  };

  static void plan(Plan& columns) {
    const auto width = static_cast<int32_t>(columns.size());
    columns.run_ends.resize(width);
    int32_t runs = 0;
    for (int32_t x = width - 1; x >= 0; --x) {
      const bool continues = x + 1 < width && columns[x + 1] == columns[x] + (columns[x] >= 0);
      columns.run_ends[x] = continues ? columns.run_ends[x + 1] : x + 1;
      runs += !continues;
    }
    columns.scattered = runs > width / 4 && std::ranges::min(columns) >= 0;
    const auto breaks = [](int32_t source, int32_t next) { return next != source - 1; };
    columns.mirrored = std::ranges::adjacent_find(columns, breaks) == columns.end();
  }

  void run(const Strip& strip, const std::vector<int32_t>& rows, const Plan& columns) {
    const int64_t pixel_bytes = pixel_bytes_, row_bytes = strip.target.width * pixel_bytes;
    char* to = static_cast<char*>(mapping_.output) + strip.output_row() * pixel_bytes;
    const int32_t source_y = rows[strip.y], first = strip.first, last = strip.last;
    const int64_t bytes = (last - first) * pixel_bytes;
    if (source_y < 0) return fill(to + first * pixel_bytes, bytes);
    // Small pixels are quicker to take from the row above, if that is the same.
    if (strip.y > 0 && to == end_of_whole_row_ && rows[strip.y - 1] == source_y &&
        pixel_bytes < 64) {
      end_of_whole_row_ = to + bytes;
      return copy_bytes(to, to - row_bytes, bytes);
    }
    if (bytes == row_bytes) end_of_whole_row_ = to + bytes;
    const char* from =
        static_cast<const char*>(mapping_.input) + strip.input_row(source_y) * pixel_bytes;
    const int32_t *sources = columns.data(), *run_ends = columns.run_ends.data();
    if (columns.scattered && pixel_bytes <= 16 && (pixel_bytes & (pixel_bytes - 1)) == 0) {
      return dispatch_size(static_cast<int32_t>(pixel_bytes), [&]<class Pixel>(Pixel) {
        if (columns.mirrored && sizeof(Pixel) < 8) {
          reverse_pixels<Pixel>(to + first * pixel_bytes, from + sources[first] * pixel_bytes,
                                last - first);
        } else {
          gather_pixels<sizeof(Pixel)>(to, from, sources, first, last);
        }
      });
    }
    if (columns.scattered && pixel_bytes < 32) {
      const auto gather = pixel_bytes > 16  ? gather_odd_pixels<16>
                          : pixel_bytes > 8 ? gather_odd_pixels<8>
                          : pixel_bytes > 4 ? gather_odd_pixels<4>
                                            : gather_odd_pixels<2>;
      return gather(to, from, sources, first, last, pixel_bytes);
    }
    const bool backwards = columns.scattered && sources[last - 1] < sources[first];
    for (int32_t x = first; x < last;) {
      if (backwards) prefetch(from, kPrefetchBytes + x * pixel_bytes, pixel_bytes);
      const int32_t end = std::min(run_ends[x], last);
      if (sources[x] < 0) {
        fill(to + x * pixel_bytes, (end - x) * pixel_bytes);
      } else {
        copy_bytes(to + x * pixel_bytes, from + sources[x] * pixel_bytes, (end - x) * pixel_bytes);
      }
      x = end;
    }
  }

 private:
  static constexpr int kFillBytes = 256;

  void fill(char* to, int64_t bytes) const {
    for (int64_t done = 0; done < bytes; done += kFillBytes) {
      copy_bytes(to + done, fill_, std::min<int64_t>(bytes - done, kFillBytes));
    }
  }

  const Mapping& mapping_;
  int64_t pixel_bytes_;
  char fill_[kFillBytes];
  const char* end_of_whole_row_ = nullptr;  // The last one that this thread copied.
};

}  // namespace

void copy_listed(Context& context, const Mapping& mapping, const AnyElement& fill,
                 const Lister<std::vector<int32_t>>& lister) {
  for_each_strip<CopyWorker>(context, mapping, lister, fill);
}

}  // namespace torchragged
