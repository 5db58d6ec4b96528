// A band of output lines of a depthwise convolution, and the input that it reads.
//
// That input is laid out with its padding, for one panel of channels at a time, so the loops over
// it know no borders and it stays in the cache. A band may run over several images.
#pragma once

#include <span>

#include "cpu/conv/jobs.h"

namespace torchragged::conv {

// A pixel of a canvas, or of a band's output, is one cell of so many channels.
constexpr int64_t kCell = int64_t{2} * kLanes<float>;

TR_HD void copy_cell(const float* source, int64_t channels, float* target) {
  int64_t done = 0;
  TR_UNROLL for (int64_t piece = kCell; piece > 0; piece /= 2) {
    if (channels & piece) std::memcpy(target + done, source + done, piece * sizeof(float));
    done += channels & piece;
    if (done == channels) break;
  }
}

// An image's lines in a band.
struct Piece {
  int32_t image;
  int64_t lines, width;       // Of its output.
  int64_t first_cell, pitch;  // Of its part of the canvas.
};

// Cells that follow each other both in the canvas and in the input.
struct Run {
  int64_t first_cell, count;
};

class Canvas {
 public:
  // Whether the pass is depthwise, with a window that there are loops for.
  static bool fits(const Pass& pass);

  // The most that a band has of each.
  struct Limits {
    Limits(const Pass& pass, int64_t wanted_cells, int64_t wanted_outputs);

    int64_t cells, outputs, halo;
  };

  Canvas(const Pass& pass, const Limits& limits, Arena& arena);

  void start() { std::fill_n(cells_, limits_.cells * kCell, 0.f); }
  // Lays out the band from output pixel `begin`, which starts a line, and returns where it ends.
  // With `continued`, the lines that it shares with the band before come from `restore`.
  int64_t lay_out(int64_t begin, int64_t end, bool continued);

  // The input pixels that fill the runs.
  int64_t first_input() const { return first_input_; }
  int64_t inputs() const { return inputs_; }
  std::span<const Piece> pieces() const { return {pieces_, pieces_end_}; }
  std::span<const Run> runs() const { return {runs_, runs_end_}; }
  float* cell(int64_t index) const { return cells_ + index * kCell; }

  void copy_from(const float* source, int64_t pitch, int64_t channels) const;
  void activate(Activation activation) const;
  void restore(const float* halo) const { std::copy_n(halo, restored_ * kCell, cells_); }
  void save(float* halo) const { std::copy_n(cell(used_ - saved_), saved_ * kCell, halo); }
  // From [tap][kCell] weights into a cell for each output pixel.
  void convolve(const float* weights, const float* bias, int64_t channels, float* outputs) const;

 private:
  void add_lines(const Image& image, int64_t top, int64_t count, int64_t pitch);

  const Pass& pass_;
  const Limits& limits_;
  float* cells_;
  Piece *pieces_, *pieces_end_ = nullptr;
  Run *runs_, *runs_end_ = nullptr;
  int64_t used_ = 0, first_input_ = 0, inputs_ = 0, restored_ = 0, saved_ = 0;
};

void activate_cells(float* cells, std::span<const Run> runs, Activation activation);

}  // namespace torchragged::conv
