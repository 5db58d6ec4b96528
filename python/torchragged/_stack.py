"""What `torch.stack(batches)` gives: an axis before the images, there to be reduced again."""

from torch import Tensor

from torchragged._batch import RaggedBatch, alias, unwrap, wrap
from torchragged._geometry import Geometry
from torchragged._layout import Layout
from torchragged._subclass import STACK_OVERRIDES, Subclass, become, plain


class RaggedStack(Subclass):
    """[K, N, ...], held as the batch [N, K, ...]."""

    _overrides = STACK_OVERRIDES
    _precedence = 2

    _geometry: Geometry
    _layout: Layout

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RaggedStack(shape={self.shape})"


def as_stack(batch: RaggedBatch) -> Tensor:
    stack = become(alias(unwrap(batch)), RaggedStack)
    stack._geometry, stack._layout = batch._geometry, batch._layout
    return stack


def as_batch(stack: RaggedStack) -> RaggedBatch:
    return wrap(alias(plain(stack)), stack._geometry, stack._layout)
