"""Runs lines of code eagerly and compiled, and reports where the two differ.

x and y are [N, 4, H, W] floats, k and j are [N, H, W] integers, c is a [4, 1, 1] that all images
share, s is [N, 4, 1, 1], and h and w are x's sizes. Each line runs on these as a graph's inputs,
and as results within the graph. What it leaves in x, k and h is compared too.
"""

import copy
import functools
import math
import operator
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from alone import SIZES, batch

from torchragged import RaggedBatch

NAMES = {"F": F, "copy": copy, "math": math, "np": np, "operator": operator, "torch": torch}
NAMES["RaggedBatch"] = RaggedBatch
PLACES = {"input": "pass", "intermediate": "x, k, h = x.clone(), k.clone(), h.long()"}


@functools.cache
def _originals():
    torch.manual_seed(0)
    x, y = batch().sigmoid(), batch().sigmoid()
    k, j = (RaggedBatch.from_images([torch.randint(1, 4, size) for size in SIZES]) for _ in "kj")
    c, s = torch.rand(4, 1, 1).double(), torch.rand(len(SIZES), 4, 1, 1).double()
    return x, y, k, j, c, s


def _operands():
    operands = [operand.clone() for operand in _originals()]
    return *operands, *operands[0].shape[2:]


def _function(lines, place):
    """Takes a set of operands for each line."""
    names = dict(NAMES, __name__=__name__)
    for index, line in enumerate(lines):
        *statements, last = line.split("; ")
        body = "; ".join([PLACES[place], *statements, f"return ({last}), x, k, h"])
        exec(f"def line_{index}(x, y, k, j, c, s, h, w): {body}", names)
    calls = ", ".join(f"line_{index}(*sets[{index}])" for index in range(len(lines)))
    # The sum makes a graph even where the lines give constants.
    exec(f"def function(sets): return {calls}, sets[0][4] + 1", names)
    return names["function"]


def _facts(value):
    """A value as nested lists of types, plain tensors and constants."""
    if isinstance(value, RaggedBatch):
        return [type(value), value.requires_grad, *value._items()]
    if isinstance(value, (tuple, list)):
        return [isinstance(value, tuple), *map(_facts, value)]
    if type(value).__qualname__ == "Dim":
        return [type(value), value.dtype, *value.tolist()]
    constant = (torch.Tensor, int, float, complex, str, torch.dtype, torch.device, type)
    return [type(value), value if isinstance(value, constant) else None]


def _same(actual, expected):
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(_same, actual, expected))
    if isinstance(expected, torch.Tensor):
        alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        return alike and torch.allclose(actual, expected, 1e-12, 1e-12, equal_nan=True)
    return actual == expected or (isinstance(expected, float) and math.isclose(actual, expected))


def _outcome(function, lines):
    """Lines share their operands unless they may write to them."""
    shared = _operands()
    sets = [_operands() if "; " in line or "_(" in line else shared for line in lines]
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = function(sets)
    except Exception as error:
        return error
    return _facts([result, sets])


def runs_eagerly(line):
    return not isinstance(_outcome(_function([line], "input"), [line]), Exception)


def _fault(lines, place, breaks, backend):
    graphs = []

    def counting(graph, inputs):
        assert not any(type(x).__module__.startswith("torchragged") for x in inputs)
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    function = _function(lines, place)
    expected = _outcome(function, lines)
    refused = isinstance(expected, Exception)
    torch.compiler.reset()
    compiled = torch.compile(function, backend=counting, fullgraph=not breaks and not refused)
    actual = _outcome(compiled, lines)
    if refused:
        if not isinstance(actual, Exception):
            return f"gives an answer, where eager mode raises {expected!r:.100}"
        named = isinstance(actual, type(expected)) or str(expected) in str(actual)
        return None if named else f"raises {actual!r:.200}, and eager mode {expected!r:.100}"
    if isinstance(actual, Exception):
        return f"raises {actual!r:.300}"
    if not _same(actual, expected):
        return "gives another answer"
    return None if breaks or len(graphs) == 1 else f"makes {len(graphs)} graphs"


def _halving(lines, place, breaks, backend):
    fault = _fault(lines, place, breaks, backend) if lines else None
    if fault is None:
        return []
    if len(lines) == 1:
        return [f"{lines[0]} ({place}): {fault}"]
    halves = lines[: len(lines) // 2], lines[len(lines) // 2 :]
    found = [one for half in halves for one in _halving(half, place, breaks, backend)]
    return found or [f"{lines} together ({place}): {fault}"]


def check(lines, breaks=False, backend="eager", places=PLACES):
    """A line that runs eagerly must make one graph, unless it `breaks`. Any other must raise.

    Those that must make one graph share it, which saves time.
    """
    together = [] if breaks else list(filter(runs_eagerly, lines))
    groups = [together, *([line] for line in lines if line not in together)]
    faults = [
        fault
        for place in places
        for group in groups
        for fault in _halving(group, place, breaks, backend)
    ]
    assert not faults, "\n".join(faults)
