"""The same values as another dtype, on another device, or apart from the autograd graph."""

import math
from typing import Any

import torch
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch, alias, keeping_metadata, parts, unwrap, wrap, wrap_like
from torchragged._origin import detached, is_part
from torchragged._overrides.registry import Function, getters, methods, named, override
from torchragged._packed import arranged
from torchragged._shape.arrangement import KEEP
from torchragged._shape.shape import is_dense_in_order, is_image_like
from torchragged._subclass import Subclass, name_of, plain

_CONVERSIONS = """
    bfloat16 bool byte char clone cpu cuda detach_ double float half int long pin_memory
    requires_grad_ share_memory_ short to type type_as
"""
_ON_THE_OBJECT = methods("detach_ requires_grad_")


@override(*methods(_CONVERSIONS), torch.clone)
def convert_values(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Another batch among the arguments only lends its dtype and device."""
    in_order = kwargs.get("memory_format") == torch.contiguous_format
    if "memory_format" in kwargs:  # The packed tensor has only one.
        kwargs = {name: value for name, value in kwargs.items() if name != "memory_format"}
    others = [plain(arg) if isinstance(arg, RaggedBatch) else arg for arg in args]
    if not isinstance(input, RaggedBatch):
        return func(plain(input) if isinstance(input, Subclass) else input, *others, **kwargs)
    if func in _ON_THE_OBJECT:  # A graph would apply them to an alias.
        _dynamo.break_graph(name_of(func))
        if name_of(func) == "detach_" and not input.requires_grad:
            return input  # A graph's result is a view to torch, which would refuse it.
    values = plain(input) if func in _ON_THE_OBJECT else unwrap(input)
    result = func(values, *others, **kwargs)
    if result is values:
        return input
    if not isinstance(result, Tensor):
        return result
    if in_order:
        result = wrap(result.contiguous(), input._geometry, input._shape.contiguous())
        return keeping_metadata(result, input)
    return keeping_metadata(wrap_like(result, input), input)


@override(*named("detach"), *getters("data"))
def detach(func: Function, input: RaggedBatch) -> Tensor:
    packed = parts(input)
    result = wrap(func(packed.values), packed.geometry, packed.shape, detached(packed.origin, func))
    return keeping_metadata(result, input)


@override(Tensor.contiguous)
def contiguous(func: Function, input: RaggedBatch, memory_format: Any = None) -> Tensor:
    """Copies where dense code does, except to move channels, which always lie last."""
    packed = parts(input)
    values, shape = packed.values, packed.shape
    if is_image_like(shape) and (
        packed.origin is None or not (shape.places or is_part(packed.origin))
    ):
        if not values.is_contiguous():
            return wrap(values.contiguous(), packed.geometry, shape.contiguous())
        return wrap(alias(values), packed.geometry, shape.contiguous()) if shape.places else input
    has_gaps = is_part(packed.origin) or values.stride(0) > math.prod(packed.channels())
    if is_dense_in_order(shape, packed.channels()) and not has_gaps:
        return input
    return wrap(*arranged(packed, KEEP * shape.rank, copy=True).unlinked())
