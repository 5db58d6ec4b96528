"""Gradients as users meet them. The engine itself sees only packed tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from torchragged import _compat, _dynamo
from torchragged._batch import RaggedBatch, alias, contents, wrap, wrap_like
from torchragged._matching import held_like
from torchragged._overrides.registry import Function, getters, override
from torchragged._packed import Packed
from torchragged._subclass import UNGUARDED_OVERRIDES, unsupported


def _outline_of(batch: RaggedBatch) -> Packed:
    """How a batch is held, without keeping it alive."""
    with _compat.as_packed():
        values = torch.empty(batch.shape, device="meta")
    return Packed(values, batch._geometry, batch._shape.fresh())


def _packed_for(value: Any, like: Packed, what: str) -> Tensor:
    """The values of a gradient or replacement for a batch. torch checks their shape."""
    if not isinstance(value, RaggedBatch) or value._shape.rank != like.shape.rank:
        raise RuntimeError(f"{what} must be a RaggedBatch with the same dimensions as the batch")
    with _compat.as_packed():
        return alias(held_like(contents(value), like, what))


@override(*getters("grad"))
def get_grad(func: Function, input: RaggedBatch) -> Tensor | None:
    _dynamo.break_graph(".grad")
    grad = func(input)
    return None if grad is None else wrap_like(alias(grad), input)


@override(Tensor.grad.__set__, Tensor.grad.__delete__, Tensor.data.__set__)  # type: ignore[attr-defined, union-attr]
def assign(func: Function, input: Any, *value: Any) -> None:
    if not isinstance(input, RaggedBatch):
        unsupported("assigning to a plain tensor's .grad or .data")
    if value and value[0] is not None:
        value = (_packed_for(value[0], _outline_of(input), ".grad or .data"),)
    func(input, *value)


@override(Tensor.register_hook)
def register_hook(func: Function, input: RaggedBatch, hook: Callable[[Tensor], Any]) -> Any:
    _dynamo.break_graph("a tensor hook")
    like = _outline_of(input)  # Holding the batch would be a cycle.

    def on_packed(grad: Tensor | None) -> Tensor | None:
        with _compat.as_packed():
            ragged = None if grad is None else wrap(*like.like(alias(grad)))
        result = hook(ragged)  # type: ignore[arg-type]
        return None if result is None else _packed_for(result, like, "a hook's result")

    return func(input, on_packed)


def _sequence(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Mapping):
        return tuple(value.values())
    single = isinstance(value, (Tensor, torch.autograd.graph.GradientEdge))
    return (value,) if single else tuple(value)


def _roots(outputs: Any, grads: Any) -> tuple[list[Any], list[Any]]:
    outputs = _sequence(outputs)
    grads = (None,) * len(outputs) if grads is None else _sequence(grads)
    packed_outputs, packed_grads = [], []
    for output, grad in zip(outputs, grads, strict=True):
        if isinstance(output, RaggedBatch):
            grad = _packed_for(grad, _outline_of(output), "a batch's gradient")
            with torch.enable_grad(), _compat.as_packed():
                output = alias(contents(output).values)
        elif isinstance(grad, RaggedBatch):
            raise RuntimeError("the gradient of a plain tensor cannot be a RaggedBatch")
        packed_outputs.append(output)
        packed_grads.append(grad)
    return packed_outputs, packed_grads


def _edges(inputs: tuple[Any, ...]) -> list[Any]:
    with _compat.as_packed():
        return [get_gradient_edge(x) if isinstance(x, RaggedBatch) else x for x in inputs]


@override(torch.autograd.backward, table=UNGUARDED_OVERRIDES)
def backward(
    func: Function, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **kwargs: Any
) -> None:
    _dynamo.break_graph("a call into autograd")
    targets = () if inputs is None else _sequence(inputs)
    for target in targets:
        if isinstance(target, RaggedBatch):
            target.retain_grad()  # As torch does for a tensor, and cannot for an edge.
    torch.autograd.backward(
        *_roots(tensors, grad_tensors), inputs=_edges(targets) or None, **kwargs
    )


@override(Tensor.backward, table=UNGUARDED_OVERRIDES)
def backward_method(func: Function, input: Tensor, gradient: Any = None, **kwargs: Any) -> None:
    backward(func, input, gradient, **kwargs)


@override(torch.autograd.grad, table=UNGUARDED_OVERRIDES)
def grad(
    func: Function,
    outputs: Any,
    inputs: tuple[Any, ...],
    grad_outputs: Any = None,
    materialize_grads: bool = False,
    **kwargs: Any,
) -> tuple[Any, ...]:
    _dynamo.break_graph("a call into autograd")
    if kwargs.get("is_grads_batched"):
        unsupported("autograd.grad with is_grads_batched")
    roots, root_grads = _roots(outputs, grad_outputs)
    results = []
    for input, result in zip(inputs, func(roots, _edges(inputs), root_grads, **kwargs)):
        if result is None:
            if materialize_grads:
                result = torch.zeros_like(input, requires_grad=kwargs["create_graph"])
        elif isinstance(input, RaggedBatch):
            with _compat.as_packed():
                result = wrap_like(alias(result), input)
        results.append(result)
    return tuple(results)
