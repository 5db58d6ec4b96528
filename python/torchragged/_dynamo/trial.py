"""Compiles a call of each kind that Dynamo has run on the packed buffer, and checks the answers.

`readiness.py` runs this as a program. It prints what went wrong and exits with status 1.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torchragged import RaggedBatch
from torchragged._dynamo import readiness


def operators(x: Any) -> list[Any]:
    y = x.sin()
    y *= 2
    return [abs(x), pow(y, 2), -x, 1 - y, x // 2, x < y, x[:, 1:, 1:]]


def assignment(x: Any) -> list[Any]:
    y = x.sin()
    x[..., :1] = 0
    y[:, 1] = 2
    return [x, y]


def functions(x: Any) -> list[Any]:
    y = F.hardswish(torch.cat((x, x.data), 1))
    return [y.mean(1), y.sum((2, 3)), *y.split(3, 1), F.max_pool2d(y, 2)]


def sizes(x: Any) -> list[Any]:
    h, w = x.shape[2:]
    padded = F.pad(x, (0, -w % 4, 0, math.ceil(h / 2)))
    return [x * (len(x) + x.dim() + x.size(1)), padded, padded[..., :h, :w]]


def _agree(actual: Any, expected: Any) -> bool:
    if type(actual) is not type(expected) or actual.dtype != expected.dtype:
        return False
    pairs = zip(actual, expected, strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b) for a, b in pairs)


def _fault(function: Callable[[Any], list[Any]]) -> str:
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for shapes in ([(2, 3, 4), (2, 5, 2)], [(2, 2, 2), (2, 4, 7), (2, 3, 3)]):
        x = RaggedBatch.from_images([torch.randn(shape, dtype=torch.float64) for shape in shapes])
        try:
            pairs = zip(compiled(x.clone()), function(x.clone()), strict=True)
            if not all(_agree(*pair) for pair in pairs):
                return f"{function.__name__}: the compiled answer is wrong"
        except Exception as error:
            return f"{function.__name__}: {type(error).__name__}: {str(error)[:200]}"
    return ""


def main() -> int:
    readiness.in_trial = True
    faults = list(filter(None, map(_fault, [operators, assignment, functions, sizes])))
    print("; ".join(faults))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
