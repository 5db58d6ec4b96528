"""Functions of size tables, each of which is an op in traced code and runs on the host.

Exported programs name these ops, so their schemas stay as they are.
"""

import builtins
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _dynamo
from torchragged._C import MAX_IMAGES, MAX_PIXELS, MAX_SIDE, survey_sizes


def _show(size: np.ndarray) -> str:
    return "x".join(str(side) for side in np.atleast_1d(size))


def _check_count(sizes: np.ndarray, what: str) -> None:
    if not 1 <= len(sizes) <= MAX_IMAGES:
        raise ValueError(f"{what}: a batch holds 1 to {MAX_IMAGES} images, not {len(sizes)}")


def checked(sizes: np.ndarray, what: str, source: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Takes over `sizes`, which may come from the sizes `source`, if they are within the limits."""
    _check_count(sizes, what)
    if sizes.dtype.kind == "f":  # Whole numbers, but perhaps too large for an integer.
        sizes = sizes.clip(0, MAX_SIDE + 1)
    sizes = sizes.astype(np.int64, order="C", copy=False)
    shortest, longest, pixels = survey_sizes(sizes)
    if shortest < 1 or longest > MAX_SIDE:
        index = int(((sizes < 1) | (sizes > MAX_SIDE)).any(1).argmax())
        if source is None:
            size = _show(sizes[index])
            raise ValueError(f"{what}: image {index} is {size}; a side must be 1 to {MAX_SIDE}")
        problem = "is too small" if sizes[index].min() < 1 else f"grows past {MAX_SIDE} a side"
        size = _show(source.numpy()[index])
        raise RuntimeError(f"{what}: image {index}, which is {size} here, {problem}")
    return _as_tensors(sizes, pixels, what)


def _as_tensors(sizes: np.ndarray, pixels: float, what: str) -> tuple[Tensor, Tensor]:
    if pixels > MAX_PIXELS:
        index = int((sizes.prod(1, dtype=np.float64).cumsum() > MAX_PIXELS).argmax())
        raise ValueError(
            f"{what}: a batch holds at most {MAX_PIXELS} pixels, not {pixels:.0f}: image {index}, "
            f"which is {_show(sizes[index])}, takes it past that"
        )
    # A geometry made during inference may be saved for a backward pass later.
    with torch.inference_mode(False):
        tensors = torch.from_numpy(sizes), torch.empty(int(pixels), 0, device="cpu")
    for tensor in tensors:
        _dynamo.mark_rows_dynamic(tensor)
    return tensors


def fake_geometry(sizes: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    extent = torch.empty(_dynamo.new_dynamic_size(), 0, device="cpu")
    return sizes.new_empty(sizes.shape), extent


def host_op(schema: str, fake: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    """Makes a function of sizes an op in traced code; eager mode calls it directly."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__.lstrip("_")
        torch.library.define(f"torchragged::{name}", schema)
        torch.library.impl(f"torchragged::{name}", "cpu", function)
        torch.library.register_fake(f"torchragged::{name}", fake)
        op = getattr(torch.ops.torchragged, name).default

        def call(*args: Any) -> Any:
            return op(*args) if is_dynamo_compiling() else function(*args)

        return call

    return register


@host_op("(Tensor sizes, str what) -> (Tensor, Tensor)", fake_geometry)
def copy_sizes(sizes: Tensor, what: str) -> tuple[Tensor, Tensor]:
    return checked(sizes.numpy().copy(), what)


@host_op("(Tensor sizes, str what) -> (Tensor, Tensor)", fake_geometry)
def copy_sides(sizes: Tensor, what: str) -> tuple[Tensor, Tensor]:
    array = sizes.numpy().astype(np.int64, order="C")
    _check_count(array, what)
    shortest, longest, pixels = survey_sizes(array)
    if shortest < 0 or longest > MAX_PIXELS:
        index = int(((array < 0) | (array > MAX_PIXELS)).any(1).argmax())
        size = _show(array[index])
        raise RuntimeError(f"{what}: image {index} is {size}; a side must be 0 to {MAX_PIXELS}")
    return _as_tensors(array, pixels, what)


@host_op("(Tensor sizes, int kept, SymInt count) -> Tensor", lambda s, _, n: s.new_empty(n, 2))
def line_sizes(sizes: Tensor, kept: int, count: int) -> Tensor:
    array, lines = sizes.numpy(), np.ones((count, 2), np.int64)
    lines[:, 1] = array[:, kept:].prod(1).repeat(array[:, :kept].prod(1))
    with torch.inference_mode(False):
        return torch.from_numpy(lines)


@host_op("(Tensor sizes, int[] rule, str what) -> (Tensor, Tensor)", fake_geometry)
def affine_sizes(sizes: Tensor, rule: Sequence[int], what: str) -> tuple[Tensor, Tensor]:
    if max(map(abs, rule)) > 4 * MAX_SIDE or min(rule[2::3]) < 1:
        raise ValueError(f"{what}: an argument is not positive, or is past the limit of {MAX_SIDE}")
    factor, shift, divisor = np.array(rule).reshape(-1, 3).T
    return checked((sizes.numpy() * factor + shift) // divisor, what, sizes)


@host_op("(Tensor sizes, float[] factors, str what) -> (Tensor, Tensor)", fake_geometry)
def scale_sizes(sizes: Tensor, factors: Sequence[float], what: str) -> tuple[Tensor, Tensor]:
    return checked(np.nan_to_num(np.floor(sizes.numpy() * np.array(factors))), what, sizes)


@host_op("(Tensor sizes, int[] factor, str what) -> (Tensor, Tensor)", fake_geometry)
def divide_sizes(sizes: Tensor, factor: Sequence[int], what: str) -> tuple[Tensor, Tensor]:
    quotient, remainder = np.divmod(sizes.numpy(), factor[0])
    if remainder.any():
        index = int(remainder.any(1).argmax())
        size = _show(sizes.numpy()[index])
        raise RuntimeError(f"{what}: image {index} is {size}, which {factor[0]} does not divide")
    return checked(quotient, what, sizes)


def fake_check(table: Tensor, *_: Any) -> Tensor:
    return table.new_empty((), dtype=torch.bool)


def passed() -> Tensor:
    return torch.ones((), dtype=torch.bool, device="cpu")


@host_op("(Tensor a, Tensor b, str what) -> Tensor", fake_check)
def _equal_sizes(first: Tensor, second: Tensor, what: str) -> Tensor:
    if len(first) != len(second):
        raise RuntimeError(f"{what}: batches of {len(first)} and {len(second)} images do not match")
    if not torch.equal(first, second):
        index = int((first != second).reshape(len(first), -1).any(1).int().argmax())
        one, other = _show(first.numpy()[index]), _show(second.numpy()[index])
        raise RuntimeError(f"{what}: the sizes of image {index} do not match: {one} and {other}")
    return passed()


def check_equal(first: Tensor, second: Tensor, what: str) -> None:
    """Raises, naming the image, unless two tables with a row per image are equal."""
    _dynamo.keep_in_graph(_equal_sizes(first, second, what))


@host_op("(Tensor holds, Tensor[] numbers, str message, str error) -> Tensor", fake_check)
def _all_hold(holds: Tensor, numbers: Sequence[Tensor], message: str, error: str) -> Tensor:
    if not holds.numpy().all():
        image = int(holds.numpy().argmin())
        message = message.replace("{image}", f"image {image}")
        for column in numbers:
            message = message.replace("{}", str(column[image].item()), 1)
        raise getattr(builtins, error)(message)
    return passed()


def require(
    holds: Tensor, message: str | Callable[[], str], *numbers: Tensor, error: str = "RuntimeError"
) -> None:
    """Raises unless it holds for every image. The message gets the first other one's name at
    "{image}" and its `numbers` at each "{}". One that takes time to write may be a function."""
    if is_dynamo_compiling() or not holds.numpy().all():
        text = message if isinstance(message, str) else message()
        _dynamo.keep_in_graph(_all_hold(holds, list(numbers), text, error))


@_dynamo.constant_while_tracing
def common_value(column: Tensor) -> int:
    """The number that all images have, or -1. Traced code sees its first batch, and must check."""
    values = column.tolist()
    return values[0] if min(values) == max(values) else -1


def upload(table: Tensor, device: torch.device) -> Tensor:
    """Copies a small host tensor to a device without waiting for it."""
    if device.type == "cuda" and not is_dynamo_compiling():
        table = table.pin_memory()
    return table.to(device, non_blocking=True)
