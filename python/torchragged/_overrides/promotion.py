"""A Dim among an operation's operands, which promotes as the Python number that it stands for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged._ops.reduce import wide_type
from torchragged._shape.dim import Dim
from torchragged._shape.tables import upload
from torchragged._subclass import Subclass, plain

_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)

# These take a number at float32's precision beside 16-bit floats, which could not hold an area.
_KEEP_FLOATS_WIDE = frozenset(
    "add sub subtract mul multiply div divide truediv true_divide floordiv floor_divide".split()
)
# These first wrap a number into the other integers' range. For the rest, int64 gives the same.
_WRAP_INTEGERS = frozenset(
    """eq ne lt le gt ge not_equal less less_equal greater greater_equal mod remainder fmod
    floordiv floor_divide""".split()
)


def _kind(dtype: torch.dtype) -> int:
    if dtype.is_complex:
        return _COMPLEX
    return _FLOAT if dtype.is_floating_point else _BOOL if dtype == torch.bool else _INTEGER


def _unwrapped(operand: Tensor) -> Tensor:
    return plain(operand) if isinstance(operand, Subclass) else operand


def common_dtype(operands: Sequence[Any]) -> torch.dtype:
    """torch's rule: scalar tensors, and after them numbers, count only if of a higher kind."""
    tensors = [_unwrapped(x) for x in operands if isinstance(x, Tensor) and type(x) is not Dim]
    dtype = torch.bool
    for tensor in tensors:
        if tensor.dim() > 0:
            dtype = torch.promote_types(dtype, tensor.dtype)
    for tensor in tensors:
        if _kind(tensor.dtype) > _kind(dtype):
            dtype = torch.promote_types(dtype, tensor.dtype)
    kinds = [_kind(plain(x).dtype) for x in operands if type(x) is Dim]
    kind = max([_BOOL, *kinds, *[_FLOAT for x in operands if isinstance(x, float)]])
    if kind > _kind(dtype):
        dtype = torch.get_default_dtype() if kind == _FLOAT else torch.int64
    return dtype


def working_dtype(common: torch.dtype, what: str, rounds: bool = False) -> torch.dtype:
    """The dtype in which the function `what` takes a number. `rounds` is for integer division."""
    name = what.strip("_")
    if what.startswith(("__r", "__i")) or name == "rsub":
        name = name[1:]
    if _kind(common) == _INTEGER:
        return common if rounds or name in _WRAP_INTEGERS else torch.int64
    return wide_type(common) if _kind(common) == _FLOAT and name in _KEEP_FLOATS_WIDE else common


def dim_rows(dim: Dim, dtype: torch.dtype, like: Tensor, count: int, what: str) -> Tensor:
    """A Dim as [N, 1, ...], of the rank and on the device of `like`. A condition stays boolean."""
    values = plain(dim)
    if values.shape[0] != count:
        raise RuntimeError(f"{what}: got sizes of {values.shape[0]} images for {count} images")
    if what.startswith("float_power"):
        dtype = torch.float64
    if values.dtype != torch.bool:
        values = values.to(dtype)
    return upload(values, like.device).view(count, *[1] * (like.dim() - 1))


def narrowed(result: Tensor, common: torch.dtype, working: torch.dtype) -> Tensor:
    """Undoes what an operand of the working dtype did to the result's."""
    return result.to(common) if result.dtype == working != common else result
