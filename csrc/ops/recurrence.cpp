#include "common/recurrence.h"

#include <tuple>

#include "ops/call.h"

namespace torchragged {
namespace {

using Five = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

RecurrentLayer read_layer(Call& call, const Tensor& rows, const Tensor& weight,
                          const OptionalTensor& projection, const Tensor& sizes, int64_t code) {
  call.check(code >= 0 && code < static_cast<int64_t>(Cell::kCount), "unknown cell ", code);
  call.check(!is_narrow(call.dtype()), "expected dtype float32 or float64");
  call.check(weight.defined() && weight.dim() == 3 && weight.numel() > 0 && weight.size(0) <= 2,
             "weight must be [1 or 2 directions, gates, features]");
  const auto cell = static_cast<Cell>(code);
  call.check(!projection || cell == Cell::kLstm, "only an LSTM has a projection");
  RecurrentLayer layer{.sequences = call.geometry(sizes, rows.size(0)),
                       .cell = cell,
                       .dtype = call.dtype(),
                       .directions = weight.size(0),
                       .hidden = 1,
                       .width = weight.size(2),
                       .weight = nullptr,
                       .projection = nullptr};
  layer.hidden = projection ? weight.size(1) / layer.gates() : layer.width;
  layer.weight = call.read("weight", weight, {layer.directions, layer.gates(), layer.width});
  layer.projection =
      call.read("projection", projection, {layer.directions, layer.width, layer.hidden});
  return layer;
}

Ints h_shape(const RecurrentLayer& layer) {
  return {layer.directions, layer.sequences.count, layer.width};
}

Ints c_shape(const RecurrentLayer& layer) {
  return {layer.directions, layer.sequences.count, layer.cell == Cell::kLstm ? layer.hidden : 0};
}

Ints rows_of(const RecurrentLayer& layer, int64_t features) {
  return {layer.sequences.pixels, layer.directions * features};
}

void* unless_empty(const Tensor& tensor) {
  return tensor.numel() > 0 ? tensor.mutable_data_ptr() : nullptr;
}

// Gives the output, the last h and c, and what the gradient needs, which is empty unless
// `training`.
Five recur(const Tensor& inputs, const Tensor& weight, const OptionalTensor& candidate_bias,
           const OptionalTensor& projection, const Tensor& first_h, const Tensor& first_c,
           const Tensor& sizes, int64_t cell, bool training) {
  check(inputs.defined() && inputs.is_cpu(), "recur: runs on the CPU only");
  Call call("recur", inputs);
  const RecurrentLayer layer = read_layer(call, inputs, weight, projection, sizes, cell);
  call.check(candidate_bias.has_value() == (layer.cell == Cell::kGru),
             "a GRU, and no other cell, takes a candidate's bias");
  Tensor output = call.allocate(rows_of(layer, layer.width));
  Tensor last_h = call.allocate(h_shape(layer)), last_c = call.allocate(c_shape(layer));
  Tensor kept = call.allocate(rows_of(layer, training ? layer.kept() : 0));
  Tensor previous_h = call.allocate(rows_of(layer, training ? layer.width : 0));
  call.run(Recur{.layer = layer,
                 .inputs = call.read("inputs", inputs, rows_of(layer, layer.gates())),
                 .candidate_bias =
                     call.read("candidate_bias", candidate_bias, {layer.directions, layer.hidden}),
                 .first_h = call.read("the first h", first_h, h_shape(layer)),
                 .first_c = call.read("the first c", first_c, c_shape(layer)),
                 .output = output.mutable_data_ptr(),
                 .last_h = last_h.mutable_data_ptr(),
                 .last_c = unless_empty(last_c),
                 .kept = unless_empty(kept),
                 .previous_h = unless_empty(previous_h)});
  return {output, last_h, last_c, kept, previous_h};
}

Five recur_grad(const Tensor& output_grad, const Tensor& last_h_grad, const Tensor& last_c_grad,
                const Tensor& kept, const Tensor& previous_h, const Tensor& weight,
                const OptionalTensor& projection, const Tensor& sizes, int64_t cell) {
  check(output_grad.defined() && output_grad.is_cpu(), "recur_grad: runs on the CPU only");
  Call call("recur_grad", output_grad);
  const RecurrentLayer layer = read_layer(call, output_grad, weight, projection, sizes, cell);
  const int64_t products = layer.cell == Cell::kGru ? layer.gates() : projection ? layer.width : 0;
  Tensor inputs_grad = call.allocate(rows_of(layer, layer.gates()));
  Tensor h_grad = call.allocate(h_shape(layer)), c_grad = call.allocate(c_shape(layer));
  Tensor product_grad = call.allocate(rows_of(layer, products));
  Tensor unprojected = call.allocate(rows_of(layer, projection ? layer.hidden : 0));
  call.run(RecurGradient{
      .layer = layer,
      .output_grad = call.read("output_grad", output_grad, rows_of(layer, layer.width)),
      .last_h_grad = call.read("last_h_grad", last_h_grad, h_shape(layer)),
      .last_c_grad = call.read("last_c_grad", last_c_grad, c_shape(layer)),
      .kept = call.read("kept", kept, rows_of(layer, layer.kept())),
      .previous_h = call.read("previous_h", previous_h, rows_of(layer, layer.width)),
      .inputs_grad = inputs_grad.mutable_data_ptr(),
      .first_h_grad = h_grad.mutable_data_ptr(),
      .first_c_grad = unless_empty(c_grad),
      .product_grad = unless_empty(product_grad),
      .unprojected = unless_empty(unprojected)});
  return {inputs_grad, h_grad, c_grad, product_grad, unprojected};
}

}  // namespace

TR_OP(recur,
      "(Tensor inputs, Tensor weight, Tensor? candidate_bias, Tensor? projection, Tensor first_h, "
      "Tensor first_c, Tensor sizes, int cell, bool training) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor)")
TR_OP(recur_grad,
      "(Tensor output_grad, Tensor last_h_grad, Tensor last_c_grad, Tensor kept, "
      "Tensor previous_h, Tensor weight, Tensor? projection, Tensor sizes, int cell) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor)")

}  // namespace torchragged
