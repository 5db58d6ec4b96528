// Writes a tile's sums. They cross shared memory, so that each thread stores 16 bytes of a row.
#pragma once

#include "cuda/conv/gather.cuh"
#include "cuda/conv/output.cuh"
#include "cuda/conv/tile.cuh"

namespace torchragged::conv {

// The rows that one thread totals when pooling.
template <class Tile>
constexpr int kRunLength = Tile::kRows * Tile::kColumns / Tile::kThreads;

template <class T, class Tile>
class Epilogue {
 public:
  using A = Accumulator<T>;

  // When pooling, a row's destination in `table` is its image.
  TR_DEVICE Epilogue(const Output& output, Shared<Reach> table, int first_row, int group,
                     int column)
      : output_(output),
        table_(table),
        first_row_(first_row),
        first_channel_(group * output.group_channels + column),
        columns_(output.group_channels - column) {}

  // `packed` says that the residual and the output can move 16 bytes at a time.
  TR_DEVICE void write(const Sums<A, Tile>& sums, bool packed) const {
    sums.for_each_pair([&](int down, int right, Pack<A, 2> pair) {
      store_shared(offset(sums.row(), sums.column() + right) + down * kRowBytes, pair);
    });
    sync_block();
    if (packed && output_.residual != nullptr) add_residual();
    if (packed && !output_.pooled) return write_packs();
    sync_block();
    write_columns(packed ? nullptr : output_.residual);
  }

 private:
  static constexpr int kPack = kPackSize<T>, kPiece = kPackSize<A>;
  static constexpr int kLanes = Tile::kColumns / kPack, kRowsAtOnce = Tile::kThreads / kLanes;
  static constexpr int kRows = Tile::kRows / kRowsAtOnce;
  static constexpr int kRowBytes = Tile::kColumns * sizeof(A);
  static_assert(Tile::kThreads % Tile::kColumns == 0);

  // Free of bank conflicts for pairs from 4 rows, and for every other piece of two lines. It
  // repeats every 4 rows.
  TR_DEVICE static int offset(unsigned row, unsigned column) {
    const unsigned plain = row * kRowBytes + column * unsigned{sizeof(A)};
    return plain ^ row % 4 * 32 ^ plain / kLineBytes % 2 * 16;
  }

  TR_DEVICE static int my_row(int i) { return threadIdx.x / kLanes + i * kRowsAtOnce; }
  TR_DEVICE static int my_column() { return threadIdx.x % kLanes * kPack; }

  TR_DEVICE static Pack<A, kPack> load_sums(int row) {
    Pack<A, kPack> sums;
#pragma unroll
    for (int i = 0; i < kPack; i += kPiece) {
      const auto piece = load_shared<Pack<A, kPiece>>(offset(row, my_column() + i));
#pragma unroll
      for (int j = 0; j < kPiece; ++j) sums[i + j] = piece[j];
    }
    return sums;
  }

  TR_DEVICE static void store_sums(int row, const Pack<A, kPack>& sums) {
#pragma unroll
    for (int i = 0; i < kPack; i += kPiece) {
      Pack<A, kPiece> piece;
#pragma unroll
      for (int j = 0; j < kPiece; ++j) piece[j] = sums[i + j];
      store_shared(offset(row, my_column() + i), piece);
    }
  }

  TR_DEVICE int64_t index(int pixel, int column) const {
    return int64_t{pixel} * output_.channels + (first_channel_ + column);
  }

  // A pass of its own, so that many loads are in flight at once.
  TR_DEVICE void add_residual() const {
    constexpr int kBatch = std::min(kRows, 8);
    if (my_column() >= columns_) return;
#pragma unroll 1
    for (int first = 0; first < kRows; first += kBatch) {
      Stored<T, kPack> packs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = my_row(first + i);
        packs[i].load(reinterpret_cast<uintptr_t>(output_.residual) +
                          index(first_row_ + row, my_column()) * sizeof(T),
                      table_.load(row).destination >= 0);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        store_sums(my_row(first + i), load_sums(my_row(first + i)) + packs[i].widen());
      }
    }
  }

  TR_DEVICE void write_packs() const {
    if (my_column() >= columns_) return;
    const auto bias = load_bias<T, kPack>(output_, first_channel_ + my_column());
#pragma unroll 2
    for (int i = 0; i < kRows; ++i) {
      const int pixel = table_.load(my_row(i)).destination;
      const auto values = activate_pack(load_sums(my_row(i)) + bias, output_.activation);
      if (pixel < 0) continue;
      store_narrowed(static_cast<T*>(output_.data) + index(pixel, my_column()), values);
    }
  }

  // A thread goes down a run of one column.
  TR_DEVICE void write_columns(const void* residual) const {
    constexpr int kRun = kRunLength<Tile>;
    const int column = threadIdx.x % Tile::kColumns, first = threadIdx.x / Tile::kColumns * kRun;
    if (column >= columns_) return;
    const A bias = load_bias<T, 1>(output_, first_channel_ + column)[0];
    RunTotal<A> run(output_, output_.pooled ? (first_row_ + first) / kRun : 0,
                    first_channel_ + column);
#pragma unroll 1
    for (int row = first; row < first + kRun; ++row) {
      const int destination = table_.load(row).destination;
      if (destination < 0) continue;
      const A value = finish_element<T>(residual, output_.activation,
                                        load_shared<A>(offset(row, column)) + bias,
                                        index(first_row_ + row, column));
      if (output_.pooled) {
        run.add(destination, value);
      } else {
        store_global(static_cast<T*>(output_.data) + index(destination, column), T(value));
      }
    }
    run.flush();
  }

  const Output& output_;
  Shared<Reach> table_;
  int first_row_, first_channel_, columns_;
};

}  // namespace torchragged::conv
