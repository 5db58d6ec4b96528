#include "cuda/columns.cuh"
// The kernels come after the loops that they run on.
#include "common/reduce_kernels.h"

namespace torchragged {

// A Word is as many bytes of a row as its size and alignment allow.
template <class Word>
__global__ void __launch_bounds__(kRowThreads) expand_kernel(ImageExpand p, RowTiles tiles) {
  const RowThread thread(tiles);
  const Word* values = static_cast<const Word*>(p.values) + thread.first_pack;
  Word* output = static_cast<Word*>(p.output) + thread.first_pack;
  ImageCursor cursor;
  Word word{};
  for (int32_t row = thread.first_row; row < thread.end_row; row += tiles.slots) {
    if (cursor.seek(p.geometry, row))
      word = load_global(values + int64_t{cursor.index} * tiles.packs);
    store_global(output + int64_t{row} * tiles.packs, word);
  }
}

TR_KERNEL(ImageExpand) {
  dispatch_size(widest_word(p.values, p.output, p.row_bytes), [&]<class Word>(Word) {
    const RowTiles tiles(context, p.geometry.pixels, p.row_bytes / sizeof(Word), 1, 16);
    launch<expand_kernel<Word>>(context, tiles.shape(), p, tiles);
  });
}

}  // namespace torchragged
