"""Runs a case on a RaggedBatch, and on each image alone with torch on the CPU in float64."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch
from torchragged._packing import pack_checked

Sizes = tuple[tuple[int, ...], ...]  # Of signals, images or volumes.
# Each quantity that is compared, in a piece for each image, or in one piece.
Quantities = dict[str, Sequence[Tensor]]


class Precision(NamedTuple):
    dtype: torch.dtype
    limit: float  # On any element's error, as a share of the largest expected element.


PRECISIONS = {
    "float64": Precision(torch.float64, 1e-11),
    "float32": Precision(torch.float32, 1e-4),
    "tf32": Precision(torch.float32, 2e-3),
    "float16": Precision(torch.float16, 2e-3),
    "bfloat16": Precision(torch.bfloat16, 1.6e-2),
}


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Tensor]  # Of a batch and the parameters.
    channels: int = 16
    parameters: tuple[tuple[int, ...], ...] = ()  # Their shapes.
    sizes: Sizes = ((13, 17), (2, 3), (24, 9), (5, 40), (4, 4))
    # In torch's own terms, where `function` calls torchragged.
    reference: Callable[..., Tensor] | None = None
    # Off where there is no gradient, or where rounding decides which side of a kink it takes.
    backward: bool = True
    spans_batch: bool = False  # The reference gets all pixels as one image.
    channels_last: bool = True  # Of the weights.
    # The batch repeats its images this often, which fills a card and costs the reference nothing.
    copies: int = 1


class Expected(NamedTuple):
    images: list[Tensor]
    parameters: list[Tensor]
    cotangents: list[Tensor]
    quantities: Quantities


def _signs(copies: int) -> list[int]:
    """Of each copy's cotangent. Like random terms, they add up to the root of their number."""
    return [1 if copy % 2 or copy < math.isqrt(copies) else -1 for copy in range(copies)]


def _on_all_pixels(function: Callable[[Tensor], Tensor], images: list[Tensor]) -> list[Tensor]:
    output = function(torch.cat([image.flatten(1) for image in images], 1)[None, :, :, None])
    if output.dim() != 4:
        return list(output)
    pieces = output[0].split([image[0].numel() for image in images], 1)
    return [piece.unflatten(1, image.shape[1:])[..., 0] for piece, image in zip(pieces, images)]


@functools.lru_cache(maxsize=2)
def expect(case: Case, coarse: bool) -> Expected:
    """Inputs are exact in float32, and if `coarse` also in TF32 and both 16-bit types."""
    generator = torch.Generator().manual_seed(0)

    def random(shape: Sequence[int], scale: float = 1) -> Tensor:
        values = torch.randn(shape, generator=generator) * scale
        return (values.bfloat16().half() if coarse else values).double()

    images = [random((case.channels, *size)).requires_grad_() for size in case.sizes]
    parameters = [
        random(shape, math.prod(shape[1:]) ** -0.5).requires_grad_() for shape in case.parameters
    ]

    def reference(x: Tensor) -> Tensor:
        return (case.reference or case.function)(x, *parameters)

    if case.spans_batch:
        outputs = _on_all_pixels(reference, images)
    else:
        outputs = [reference(image[None])[0] for image in images]
    cotangents = [random(output.shape) for output in outputs]
    quantities: Quantities = {"output without gradients": [y.detach() for y in outputs]}
    if case.backward:
        grads = torch.autograd.grad(outputs, images + parameters, cotangents)
        quantities["output"] = quantities["output without gradients"]
        quantities["input gradient"] = grads[: len(images)]
        for index, grad in enumerate(grads[len(images) :]):
            quantities[f"gradient of parameter {index}"] = [grad * sum(_signs(case.copies))]
    return Expected(images, parameters, cotangents, quantities)


def compute(case: Case, expected: Expected, dtype: torch.dtype, device: torch.device) -> Quantities:
    items = [image.detach().to(dtype) for image in expected.images]
    packed = pack_checked(items, len(case.sizes[0])).values
    values = packed.to(device, dtype).repeat(case.copies, 1).requires_grad_(case.backward)
    sizes = case.sizes * case.copies
    parameters = []
    for parameter in expected.parameters:
        last = case.channels_last and parameter.dim() == 4
        layout = torch.channels_last if last else torch.contiguous_format
        moved = parameter.detach().to(device, dtype, copy=True, memory_format=layout)
        parameters.append(moved.requires_grad_(case.backward))

    def forward() -> Sequence[Tensor]:
        return case.function(RaggedBatch.from_packed(values, sizes), *parameters).unbind()

    with torch.no_grad():  # Some kernels differ when they keep nothing for backward.
        quantities: Quantities = {"output without gradients": forward()}
    if case.backward:
        outputs = quantities["output"] = forward()
        positive = [cotangent.to(device, outputs[0].dtype) for cotangent in expected.cotangents]
        signed = {1: positive, -1: [-cotangent for cotangent in positive]}
        signs = _signs(case.copies)
        cotangents = [cotangent for sign in signs for cotangent in signed[sign]]
        grad, *grads = torch.autograd.grad(outputs, [values, *parameters], cotangents)
        column = torch.tensor(signs, dtype=dtype).to(device)[:, None]
        unsigned = (grad.reshape(case.copies, -1) * column).view(grad.shape)
        quantities["input gradient"] = RaggedBatch.from_packed(unsigned, sizes).unbind()
        for index, grad in enumerate(grads):
            quantities[f"gradient of parameter {index}"] = [grad]
    return quantities


def _error(actual: Sequence[Tensor], wanted: Tensor) -> float:
    """The largest in any copy of a piece. A NaN or a wrong shape is infinitely wrong."""
    if any(piece.shape != wanted.shape for piece in actual):
        return math.inf
    copies = torch.stack(list(actual)).double()
    error = (copies - wanted.to(copies.device)).abs().max().item()
    return math.inf if math.isnan(error) else error


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous, conv.fp32_precision = conv.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        conv.fp32_precision = previous


def largest_error(case: Case, precision: str, device: torch.device) -> tuple[float, str]:
    """As a share of the largest expected element, and where it is."""
    expected = expect(case, coarse=precision not in ("float64", "float32"))
    with _tf32(allowed=precision == "tf32"):
        actual = compute(case, expected, PRECISIONS[precision].dtype, device)
    errors = []
    with torch.no_grad():
        for name, pieces in expected.quantities.items():
            scale, count = max(piece.abs().max().item() for piece in pieces), len(pieces)
            for index, piece in enumerate(pieces):
                place = f"{name} of image {index}" if count > 1 else name
                errors.append((_error(actual[name][index::count], piece) / scale, place))
    return max(errors, key=lambda pair: pair[0])
