"""Views between complex values and their parts, as rotary position tables use them."""

from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, parts, result_of, wrap
from torchragged._overrides.arguments import features
from torchragged._overrides.registry import Function, getters, named, override
from torchragged._packed import arranged, unsqueeze
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import KEEP
from torchragged._subclass import name_of


@override(*named("conj imag real resolve_conj resolve_neg"), *getters("imag real"))
def part(func: Function, input: RaggedBatch) -> Tensor:
    packed = parts(input)
    values = getattr(torch, name_of(func))(packed.values)
    return input if values is packed.values else wrap(*packed.view(values, packed.shape))


@override(torch.view_as_real)
def view_as_real(func: Function, input: RaggedBatch) -> Tensor:
    packed = parts(input)
    return wrap(*packed.view(func(packed.values), unsqueeze(packed, packed.shape.rank).shape))


@override(torch.view_as_complex)
def view_as_complex(func: Function, input: Any) -> Tensor:
    packed = features(parts(input), -1, 2, "view_as_complex")
    if not packed.values.is_contiguous():  # The pairs may be apart here, and not in dense code.
        packed = arranged(packed, KEEP * packed.shape.rank, copy=True)
    shape = shapes.without(packed.shape, (packed.shape.rank - 1,), False)
    return result_of(packed.view(func(packed.values), shape))
