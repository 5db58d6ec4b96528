"""The part of one recurrent layer that runs step by step, on the CPU, in one or two directions.

`inputs` has what the input and the biases add to each gate, for the directions side by side. Each
image of `sizes` is a sequence. A cell without a c takes and gives an empty one.
"""

from typing import Any

import torch
from torch import Tensor

from torchragged._ops.conv import conv2d_weight_grad
from torchragged._ops.registration import Gradients, Saved, register
from torchragged._ops.time_major import through_torch

CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # As torch names its functions.
LSTM, GRU = 0, 1


def _fake(inputs: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _bias, _projection, h, c, _sizes, cell, training = rest
    rows, features = inputs.shape[0], weight.shape[0] * weight.shape[2]
    kept = inputs.shape[1] + (weight.shape[0] * c.shape[2] if cell != GRU else features)
    shapes = (
        (rows, features),
        h.shape,
        c.shape,
        (rows, kept * training),
        (rows, features * training),
    )
    return tuple([inputs.new_empty(shape) for shape in shapes])


def _fake_gradients(grad: Tensor, h_grad: Tensor, c_grad: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _kept, _previous, weight, projection, _sizes, cell = rest
    rows, gates, projects = grad.shape[0], weight.shape[0] * weight.shape[1], projection is not None
    products = gates if cell == GRU else grad.shape[1] * projects
    shapes = (
        (rows, gates),
        h_grad.shape,
        c_grad.shape,
        (rows, products),
        (rows, gates // 4 * projects),
    )
    return tuple([grad.new_empty(shape) for shape in shapes])


def _save(ctx: Any, inputs: Saved, outputs: tuple[Tensor, ...]) -> None:
    ctx.cell, ctx.training = inputs[7:]
    ctx.mark_non_differentiable(*outputs[3:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:7], *outputs[3:])


def _weight_grad(operand: Tensor, grad: Tensor, sizes: Tensor, like: Tensor) -> Tensor:
    """Each direction is a group of a 1x1 convolution."""
    window = [1, 1, 1, 0, 0] * 2
    grouped = conv2d_weight_grad(operand, grad, sizes, sizes, window, len(like), False, False)
    return grouped.view(like.shape)


def _backward(ctx: Any, saved: Saved, *given: Tensor | None) -> Gradients:
    inputs, weight, bias, projection, h, c, sizes, kept, previous = saved
    shapes = (inputs.shape[0], weight.shape[0] * weight.shape[2]), h.shape, c.shape
    grads = [h.new_zeros(shape) if grad is None else grad for grad, shape in zip(given, shapes)]
    # A program that was exported without gradients may be asked for them after all.
    if torch.is_grad_enabled() or not ctx.training:
        return _gradients_through_torch(ctx, saved, grads)
    inputs_grad, h_grad, c_grad, product_grad, unprojected = _recur_grad(
        *grads, kept, previous, weight, projection, sizes, ctx.cell
    )
    weight_grad = bias_grad = projection_grad = None
    if ctx.needs_input_grad[1]:
        gates_grad = product_grad if ctx.cell == GRU else inputs_grad
        weight_grad = _weight_grad(previous, gates_grad, sizes, weight)
    if bias is not None and ctx.needs_input_grad[2]:
        bias_grad = product_grad.unflatten(1, (len(bias), 3, -1))[:, :, 2].sum(0)
    if projection is not None and ctx.needs_input_grad[3]:
        projection_grad = _weight_grad(unprojected, product_grad, sizes, projection)
    return inputs_grad, weight_grad, bias_grad, projection_grad, h_grad, c_grad


def _gradients_through_torch(ctx: Any, saved: Saved, grads: list[Tensor]) -> Gradients:
    """Slower, but differentiable. Each direction's input weight only picks its own gates."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Through views, an operand that was computed from another counts only for itself.
        operands: list[Any] = [x if x is None else x.view_as(x) for x in saved[:6]]
        inputs, weight, bias, projection, h, c = operands
        pickers = torch.eye(inputs.shape[1], dtype=h.dtype, device="cpu").chunk(len(weight))
        zeros, parameters = weight.new_zeros(weight.shape[1]), []
        for k, picker in enumerate(pickers):
            own = zeros if bias is None else torch.cat([zeros[len(bias[k]) :], bias[k]])
            parameters += [picker, weight[k], zeros, own]
            parameters += [] if projection is None else [projection[k]]
        states, settings = [h, c][: 1 + (ctx.cell == LSTM)], (True, 1, 0.0, True, len(weight) == 2)
        layer, lengths = getattr(torch, CELLS[ctx.cell]), saved[6].prod(1)
        outputs = through_torch(layer, inputs, lengths, states, parameters, *settings)
    wanted = [x for x, needed in zip(operands, ctx.needs_input_grad) if needed]
    found = iter(
        torch.autograd.grad(
            outputs, wanted, grads[: len(outputs)], create_graph=create_graph, allow_unused=True
        )
    )
    return tuple([next(found) if needed else None for needed in ctx.needs_input_grad[:6]])


_recur = register("recur", _fake, _save, _backward)
_recur_grad = register("recur_grad", _fake_gradients)


def recur(
    inputs: Tensor,
    weight: Tensor,
    candidate_bias: Tensor | None,
    projection: Tensor | None,
    h: Tensor,
    c: Tensor,
    sizes: Tensor,
    cell: int,
) -> tuple[Tensor, ...]:
    """The output's rows, and the last h and c. The weights have a part for each direction."""
    operands = inputs, weight, candidate_bias, projection, h, c
    learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
    return _recur(*operands, sizes, cell, learns)[:3]
