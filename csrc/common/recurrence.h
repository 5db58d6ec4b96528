// The part of a recurrent layer that runs step by step, on the CPU. cuDNN serves a GPU.
#pragma once

#include "common/geometry.h"
#include "common/scalar.h"

namespace torchragged {

// In the order of CELLS in python/torchragged/_ops/recurrence.py.
enum class Cell : int32_t { kLstm, kGru, kTanh, kRelu, kCount };

// Each image is a sequence. The second direction runs from its end to its start. Tensors with a row
// for each step hold the directions side by side, and states are [directions, sequences, ...].
struct RecurrentLayer {
  Geometry sequences;
  Cell cell;
  Dtype dtype;  // float32 or float64.
  int64_t directions, hidden;
  int64_t width;           // Of h, which is `hidden` unless an LSTM projects it.
  const void* weight;      // [directions, gates(), width], with the gates in torch's order.
  const void* projection;  // [directions, width, hidden], or null.

  int64_t gates() const { return hidden * (cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1); }
  // What a step keeps for the gradient: its gates after their activations, then an LSTM's previous
  // c, or the part of a GRU's candidate that comes from h.
  int64_t kept() const {
    return gates() + (cell == Cell::kLstm || cell == Cell::kGru ? hidden : 0);
  }
};

struct Recur {
  TR_PARAMS(Recur);
  RecurrentLayer layer;
  const void* inputs;          // What the input and the biases add to each gate.
  const void* candidate_bias;  // A GRU's, which its reset gate scales. Null for other cells.
  const void *first_h, *first_c;
  void *output, *last_h, *last_c;
  void *kept, *previous_h;  // Null where no gradient will be needed.
};

struct RecurGradient {
  TR_PARAMS(RecurGradient);
  RecurrentLayer layer;
  const void *output_grad, *last_h_grad, *last_c_grad;
  const void *kept, *previous_h;
  void *inputs_grad, *first_h_grad, *first_c_grad;
  // For the weights' gradients. For a GRU, the gradient of what h adds to the gates. With a
  // projection, the gradient of its result, and its operand.
  void *product_grad, *unprojected;
};

}  // namespace torchragged
