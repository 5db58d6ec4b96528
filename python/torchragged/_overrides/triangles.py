"""`triu` and `tril`, from which causal masks are made."""

from typing import Any

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, wrap
from torchragged._matching import expand_rows
from torchragged._overrides.arguments import within_items
from torchragged._overrides.composing import call
from torchragged._overrides.registry import Function, methods, named, override
from torchragged._packed import Packed, holding
from torchragged._shape.arrangement import MERGE, SIDE_LAST
from torchragged._shape.tables import upload
from torchragged._subclass import name_of


def _triangle(input: RaggedBatch, diagonal: Any, what: str) -> Packed:
    packed, rank = contents(input), input._shape.rank
    if rank < 2:
        raise RuntimeError(f"{what}: the input must have at least 2 dimensions")
    packed = within_items(within_items(packed, rank - 2, what), rank - 1, what)
    if not packed.shape.is_ragged(rank - 2) and not packed.shape.is_ragged(rank - 1):
        packed = holding(packed, MERGE, rank - 2, rank - 1)
        return packed.like((torch.triu if what == "triu" else torch.tril)(packed.values, diagonal))
    packed = holding(packed, SIDE_LAST, rank - 2, rank - 1)
    values, geometry = packed.values, packed.geometry
    heights, widths = packed.lengths(rank - 2), packed.lengths(rank - 1)
    facts = [geometry.offsets()[:-1], heights, widths]
    at_rows = expand_rows(upload(torch.stack(facts, 1), values.device), geometry)
    start, height, width = at_rows.unbind(1)
    place = torch.arange(geometry.pixels, device=values.device) - start
    above = place % width - place // width % height
    dropped = above < diagonal if what == "triu" else above > diagonal
    return packed.like(values.masked_fill(dropped.view(-1, *[1] * (values.dim() - 1)), 0))


@override(*named("triu tril"))
def triangle(func: Function, input: RaggedBatch, diagonal: Any = 0) -> Tensor:
    return wrap(*_triangle(input, diagonal, name_of(func)))


@override(*methods("triu_ tril_"))
def triangle_in_place(func: Function, input: RaggedBatch, diagonal: Any = 0) -> Tensor:
    return call(Tensor.copy_, input, wrap(*_triangle(input, diagonal, name_of(func)[:-1])))
