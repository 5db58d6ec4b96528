"""A batch's shape and its other facts."""

from typing import Any

import torch
from torch import Tensor

from torchragged import _dynamo
from torchragged._batch import RaggedBatch
from torchragged._overrides.registry import Function, getters, methods, named, override
from torchragged._shape.dim import Dim, refuse_one_number, size_of, sizes_of
from torchragged._shape.shape import is_image_like
from torchragged._subclass import DIM_OVERRIDES, name_of, plain, unsupported

# Facts that are the same for a batch, or a Dim, and for the tensor under it.
_PROPERTIES = """
    device dtype is_cpu is_cuda is_meta is_mkldnn is_mps is_nested is_quantized is_sparse is_xpu
    itemsize layout requires_grad
"""
_QUERIES = "element_size get_device is_complex is_floating_point is_inference is_signed __dir__"
_SHARED = [*getters(_PROPERTIES), *methods(_QUERIES), torch.is_floating_point, torch.is_complex]
_OF_THE_BUFFER = "data_ptr is_pinned is_shared nelement record_stream untyped_storage"


@override(*_SHARED, table=DIM_OVERRIDES)
@override(*_SHARED, *methods(_OF_THE_BUFFER), *named("numel"), *getters("nbytes"))
def fact(func: Function, input: Any, *args: Any) -> Any:
    return func(plain(input), *args)


@override(
    *getters("grad_fn is_leaf output_nr retains_grad _version _backward_hooks"),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    Tensor.retain_grad,
)
def autograd_fact(func: Function, input: RaggedBatch, *args: Any) -> Any:
    if name_of(func) != "grad_fn":  # The others would make the batch itself an input of the graph.
        _dynamo.break_graph("a fact about autograd")
    return func(input, *args)


@override(Tensor.is_contiguous)
def is_contiguous(func: Function, input: RaggedBatch, memory_format: Any = None) -> bool:
    shape = input._shape
    return plain(input).is_contiguous() and (is_image_like(shape) or not shape.places)


@override(torch.result_type)
def result_type(func: Function, *operands: Any) -> torch.dtype:
    return func(*[plain(item) if isinstance(item, RaggedBatch) else item for item in operands])


@override(*getters("shape"), Tensor.size)
def size(func: Function, input: RaggedBatch, dim: int | None = None) -> Any:
    geometry, shape, packed = input._geometry, input._shape, plain(input).shape
    if dim is None:
        return sizes_of(geometry, shape, packed)
    return size_of(geometry, shape, packed, shape.axis(dim))


@override(*getters("ndim"), *methods("dim ndimension"))
def rank(func: Function, input: RaggedBatch) -> int:
    return input._shape.rank


@override(Tensor.__bool__)
def truth(func: Function, input: RaggedBatch) -> bool:
    """Of one number for each image, as `(mask == causal).all()` gives, if they all agree."""
    _dynamo.break_graph("a branch on values")
    values, geometry = plain(input), input._geometry
    if (
        input._shape.batch_axis() is not None
        or input._shape.fixed
        or values.numel() != geometry.count
    ):
        unsupported("__bool__")
    truths = [bool(value) for value in values.flatten().tolist()]
    if any(truths) and not all(truths):
        unsupported(
            f"a condition that holds for image {truths.index(True)} but not for image "
            f"{truths.index(False)}"
        )
    return truths[0]


@override(Tensor.__len__)
def length(func: Function, input: RaggedBatch) -> int:
    if input._shape.rank == 0:
        raise TypeError("len() of a 0-d tensor")
    first = size(func, input, 0)
    return refuse_one_number("len() of a ragged dimension") if isinstance(first, Dim) else first
