"""The size that `nn.Resize` gives each image."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from torchragged import _dynamo
from torchragged._shape import tables
from torchragged._shape.geometry import Geometry

# The shorter side, the limit on the longer one, the multiple and the pixel budget; 0 for none.
Rule = tuple[int, int, int, int]


def _fitted(sizes: np.ndarray, rule: Sequence[int]) -> np.ndarray:
    shorter, longest, multiple, budget = rule
    short, long = sizes.min(1), sizes.max(1)
    if shorter:
        short, long = np.full_like(short, shorter), shorter * long // short
    if longest:
        shrinks = (long > longest) | (shorter == 0)
        short, long = np.where(
            shrinks, (longest * short // long, np.full_like(long, longest)), (short, long)
        )
    sides = np.stack([short, long], 1).astype(np.float64)  # An area may not fit 64 bits yet.
    if budget or multiple > 1:
        sides = _within_limits(sides.clip(min=1), longest or np.inf, multiple, budget or np.inf)
    return np.where(sizes[:, :1] < sizes[:, 1:], sides, sides[:, ::-1])


def _within_limits(sides: np.ndarray, longest: float, multiple: int, budget: float) -> np.ndarray:
    """Rounds [N, 2] shorter and longer sides to the nearest multiple, or down if limits demand."""
    over = sides.prod(1, keepdims=True) > budget
    scaled = np.sqrt(budget * sides / sides[:, ::-1])  # Exact where it is a whole number.
    steps = np.where(over, scaled, sides) / multiple
    nearest = np.floor(steps + 0.5).clip(1, np.floor(longest / multiple))
    fits = nearest.prod(1, keepdims=True) * multiple**2 <= budget
    steps = np.where(fits, nearest, np.floor(steps).clip(min=1))
    # A side that was raised to one multiple leaves less for the other.
    steps[:, 1] = np.minimum(steps[:, 1], np.floor(budget / (steps[:, 0] * multiple**2)))
    return steps * multiple


@tables.host_op("(Tensor sizes, int[] rule) -> (Tensor, Tensor)", tables.fake_geometry)
def _fit_sizes(sizes: Tensor, rule: Sequence[int]) -> tuple[Tensor, Tensor]:
    given = sizes.numpy()
    fitted = np.where(given.min(1, keepdims=True) > 0, _fitted(given.clip(min=1), rule), 0)
    return tables.checked(fitted, "Resize", sizes)


def fitted_geometry(source: Geometry, rule: Rule) -> Geometry:
    return Geometry(*_fit_sizes(source.sizes, rule))


@_dynamo.constant_while_tracing
def fitted_size(height: int, width: int, rule: Rule) -> tuple[int, int]:
    """The same for one image, whose size need not be valid."""
    height, width = _fitted(np.array([[height, width]]).clip(min=1), rule)[0]
    return int(height), int(width)
