"""Runs that leave no trace, and that give the same packed and alone if the code is fit to pack."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchragged import _compat
from torchragged._adapt import ambient, trees
from torchragged._adapt.reach import Reach
from torchragged._adapt.watch import Refusal, Undo, Watch, names_dimension_0
from torchragged._batch import RaggedBatch
from torchragged._shape.dim import Dim
from torchragged._shape.shape import BATCH

_SEED = 0x7A66ED
_DROPOUTS = set("alpha_dropout dropout dropout1d dropout2d dropout3d feature_alpha_dropout".split())
_DROPOUT_PLACES = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
_RECURRENT = {"gru", "lstm", "rnn_relu", "rnn_tanh"}
# Noise becomes a constant that drops no path and no layer, so that all of the code is rehearsed.
_NOISE = dict.fromkeys("rand rand_like randn randn_like normal_ uniform_".split(), 0.96875)
_NOISE |= {"bernoulli": 1, "bernoulli_": 1}
_OTHER_DRAWS = set("multinomial normal poisson randint randint_like random_ randperm".split())

_READS = "item tolist numpy equal allclose is_nonzero"
_TO_PYTHON = {*_READS.split(), *[f"__{n}__" for n in "array bool contains float index int".split()]}
# Their results' shapes alone hide a lost batch where another dimension is as long.
_REDUCTIONS = set("all amax amin any argmax argmin max mean median min prod std sum var".split())
_TAKE_ONLY_A_TYPE = {"to", "type_as"}


class Inconclusive(Exception):
    """NaN would reach an op that a card answers with a fatal assertion."""


def _seed() -> None:
    torch.default_generator.manual_seed(_SEED)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(_SEED)


class Steady(Watch):
    """Takes out what is meant to differ between a batch and its images: noise and batch norm."""

    seeds_itself = False
    has_own_backward = False

    def run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        self.has_own_backward |= name == "register_hook" or not _compat.forward_grad_enabled()
        if func in (F.batch_norm, torch.batch_norm):
            return self._with_fixed_statistics(func, args, kwargs)
        if name in _DROPOUTS or name in _NOISE or name in _OTHER_DRAWS:
            self.seeds_itself |= torch.initial_seed() != _SEED
            self.seeds_itself |= kwargs.get("generator") not in (None, *self.undo.reach.generators)
            kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
        if name in _DROPOUTS:
            args, kwargs = _with_zero(args, kwargs, 1, "p")
        elif name in _DROPOUT_PLACES:
            args, kwargs = _with_zero(args, kwargs, _DROPOUT_PLACES[name], "dropout_p")
        elif name in _RECURRENT:  # The form for a PackedSequence has one more argument before it.
            args, kwargs = _with_zero(args, kwargs, 5 + isinstance(args[3], list), "dropout")
        elif name in _NOISE:
            noise = func(*args, **kwargs)
            with torch.no_grad():
                return noise.fill_(_NOISE[name])
        elif name in _OTHER_DRAWS:
            _seed()
        return func(*args, **kwargs)

    def _with_fixed_statistics(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = batch_norm_arguments(func, args, kwargs)
        if given["running_mean"] is None:
            like = given["input"] if given["weight"] is None else given["weight"]
            ones = torch.ones(given["input"].shape[1], dtype=like.dtype, device=like.device)
            given |= {"running_mean": ones * 0, "running_var": ones}
        given["training"] = False
        return F.batch_norm(**given)


def batch_norm_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By the names of `F.batch_norm`, which passes all of them on."""
    pairs = ["running_mean running_var", "weight bias"][:: 1 if func is F.batch_norm else -1]
    names = " ".join(["input", *pairs, "training momentum eps"]).split()
    given = dict(zip(names, args)) | kwargs
    return {name: given[name] for name in names}


def _with_zero(args: Any, kwargs: dict[str, Any], place: int, name: str) -> tuple[Any, Any]:
    if len(args) > place:
        return (*args[:place], 0.0, *args[place + 1 :]), kwargs
    return args, kwargs | {name: 0.0}


class Tracking(Steady):
    """Follows the images' values through packed code, and refuses a reduction over the batch even
    where it makes no difference to this one."""

    def __init__(self, undo: Undo, inputs: list[Tensor], rows: int, poisoned: bool) -> None:
        super().__init__(undo)
        self.rows, self.poisoned = rows, poisoned
        self.derived = WeakIdKeyDictionary()
        self.refusal = ""  # In case the model catches the exception.
        for tensor in inputs:
            self.derived[tensor] = None

    def is_derived(self, value: Any) -> bool:
        return isinstance(value, RaggedBatch) or (
            isinstance(value, Tensor) and value in self.derived
        )

    def run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = args[:1] if name in _TAKE_ONLY_A_TYPE else (args, kwargs)
        sources = (
            []
            if name.startswith("new_")
            else list(filter(self.is_derived, trees.tensors(operands)))
        )
        if sources and name in _TO_PYTHON:
            self._refuse(f"it reads values of the whole batch, with {name.strip('_')}")
        ours = _compat.in_guard()
        if not ours and name in _REDUCTIONS and names_dimension_0(args, kwargs):
            plain = [source for source in sources if not isinstance(source, RaggedBatch)]
            if any(source.shape[:1] == (self.rows,) for source in plain):
                self._refuse(f"it reduces over the batch, with {name}")
        if not ours and name == "unbind" and sources and _unbinds_images(*args, **kwargs):
            self._refuse("it takes the batch apart")
        if sources and self.poisoned and name in ("binary_cross_entropy", *_OTHER_DRAWS):
            raise Inconclusive
        result = super().run(func, name, args, kwargs)
        for output in (
            trees.tensors(args[0] if name == "__setitem__" else result) if sources else ()
        ):
            if isinstance(output, Dim):
                continue
            if self.poisoned and output.dtype in (torch.int32, torch.int64):
                raise Inconclusive
            if not isinstance(output, RaggedBatch):
                if not ours and any(self._loses_rows(source, output) for source in sources):
                    self._refuse(f"it reduces over the batch, with {name.strip('_')}")
                self.derived[output] = None
        return result

    def _loses_rows(self, source: Tensor, output: Tensor) -> bool:
        if output.numel() >= source.numel():
            return False
        if getattr(output, "torchragged_rows", None) is False or output.dim() == 0:
            return True
        had_rows = isinstance(source, RaggedBatch) or self.rows in source.shape
        return had_rows and self.rows not in output.shape

    def _refuse(self, reason: str) -> None:
        self.refusal = reason
        raise Refusal(reason)


def _unbinds_images(input: Tensor, dim: int = 0) -> bool:
    return isinstance(input, RaggedBatch) and input._shape.axes[dim] == BATCH


@contextlib.contextmanager
def rehearsing(reach: Reach) -> Iterator[Undo]:
    undo = Undo(reach)
    for buffer in reach.buffers():  # Code that a Watch cannot see may write to these.
        undo.keep(buffer)
    hooks, cached = ambient.pop_hooks(None), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    _seed()
    try:
        yield undo
    finally:
        undo()
        torch.set_autocast_cache_enabled(cached)
        ambient.push_hooks(hooks)


def copied(tree: Any) -> Any:
    """Arguments that a rehearsal may write to, with no way back into the caller's graph."""
    copies: dict[int, Tensor] = {}

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or isinstance(leaf, torch.nn.Parameter):
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        if id(leaf) not in copies:
            copies[id(leaf)] = leaf.detach().clone().requires_grad_(leaf.requires_grad).clone()
        return copies[id(leaf)]

    with ambient.with_versions():
        return trees.mapped(copy, tree)
