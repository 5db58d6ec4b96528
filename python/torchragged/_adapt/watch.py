"""Following packed code as it runs: which way it went, and how to undo what it did."""

import functools
import random
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from torchragged import _compat, _dynamo
from torchragged._adapt.reach import Reach, storage_of
from torchragged._adapt.state import Snapshot
from torchragged._batch import RaggedBatch

_ASSIGNMENTS = {
    f"__{name}__"
    for name in "iadd iand idiv ifloordiv ilshift imod imul ior ipow irshift isub itruediv ixor "
    "setitem".split()
}
_RUNNING_STATISTICS = {F.batch_norm: 1, torch.batch_norm: 3, F.instance_norm: 1}
# These span the batch, which a rehearsal misses if its images hold the same values, or none.
_SEARCHES = {"argwhere", "histc", "masked_select", "nonzero", "unique"}


class Refusal(Exception):
    """Why a module does not run packed."""


class Undo:
    """Puts back attributes, the model's tensors and the random state."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.attributes = Snapshot(reach)
        self.journal: list[tuple[Tensor, Tensor]] = []
        self.repointed: list[tuple[Tensor, Tensor]] = []
        generators = [torch.default_generator, *reach.generators]
        if torch.cuda.is_initialized():
            generators += torch.cuda.default_generators
        self.generators = [(generator, generator.get_state()) for generator in generators]
        self.python, self.numpy = random.getstate(), np.random.get_state()

    def keep(self, tensor: Tensor) -> None:
        """Before a write."""
        with _compat.as_packed():
            if tensor.layout == torch.strided and 0 not in tensor.stride():
                self.journal.append((tensor.data, tensor.detach().clone()))

    def __call__(self) -> None:
        self.attributes.restore()
        for tensor, data in reversed(self.repointed):
            tensor.data = data
        for tensor, values in reversed(self.journal):
            with torch.inference_mode(tensor.is_inference()):
                tensor.copy_(values)
        for generator, state in self.generators:
            generator.set_state(state)
        random.setstate(self.python)
        np.random.set_state(self.numpy)


@functools.lru_cache(4096)
def _writes_first_argument(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


def _targets(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """What a call may write to."""
    if func in _RUNNING_STATISTICS:
        if kwargs.get("training") is False:
            return []
        place = _RUNNING_STATISTICS[func]
        return [*args[place : place + 2], kwargs.get("running_mean"), kwargs.get("running_var")]
    if _writes_first_argument(func) or kwargs.get("inplace"):
        target = args[0] if args else next(iter(kwargs.values()), None)
    else:
        target = args[1] if kwargs.get("max_norm") else kwargs.get("out")
    return [] if target is None else list(target) if isinstance(target, (list, tuple)) else [target]


def names_dimension_0(args: Any, kwargs: dict[str, Any]) -> bool:
    dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
    dim = dim[0] if type(dim) in (tuple, list) and dim else dim
    return type(dim) is int and dim == 0


def _counts_unequal_images(name: str, args: Any) -> bool:
    """`x.numel() // len(x)` is right only for as long as the images are equally large."""
    if name not in ("numel", "nelement") or not args or not isinstance(args[0], RaggedBatch):
        return False
    with _compat.as_packed():
        return args[0]._geometry.areas().unique().numel() > 1


def _searches_the_batch(name: str, operands: list[Any]) -> bool:
    searches = name in _SEARCHES or (name == "where" and len(operands) == 1)
    return searches and any(isinstance(operand, RaggedBatch) for operand in operands)


class Watch(TorchFunctionMode):
    """Notes the lines that call torch, by which a branch that no rehearsal took is known."""

    def __init__(self, undo: Undo) -> None:
        super().__init__()
        self.undo = undo
        self.sites: set[Hashable] = set()

    @_dynamo.never_a_frame
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__" or torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if _searches_the_batch(name, [*args, *kwargs.values()]):
            raise Refusal(f"{name} would span the batch")
        frame: Any = sys._getframe(1)
        if frame.f_code is handle_torch_function.__code__:
            frame = frame.f_back.f_back
        manner = names_dimension_0(args, kwargs), _counts_unequal_images(name, args)
        self.sites.add((frame.f_code, frame.f_lineno, name, manner))
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self.undo.repointed.append((args[0], args[0].data))
        for target in _targets(func, args, kwargs):
            if isinstance(target, Tensor) and storage_of(target) in self.undo.reach.storages:
                self.undo.keep(target)
        return self.run(func, name, args, kwargs)

    def run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)
