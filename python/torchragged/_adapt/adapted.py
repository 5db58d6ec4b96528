"""`adapt`, and the module and the function that it returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

from torch.nn import Module

from torchragged._adapt.arguments import Splitter
from torchragged._adapt.report import Report
from torchragged._adapt.results import Joiner
from torchragged._items import checked_ragged_option
from torchragged._splitting import Names

if TYPE_CHECKING:
    from torchragged._adapt.runner import Runner

Ragged = bool | int | Sequence[int] | None

_SHARED_TABLES = (
    "_parameters _buffers _modules _non_persistent_buffers_set _load_state_dict_post_hooks"
)


class AdaptedModule(Module):
    """Has the model's own tables of members, so that every name stays as it is."""

    _model: Module
    _runner: Runner

    def __init__(self, model: Module, runner: Runner) -> None:
        super().__init__()
        vars(self).update({name: getattr(model, name) for name in _SHARED_TABLES.split()})
        vars(self).update(_model=model, _runner=runner)
        del vars(self)["training"]  # It is the model's.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._runner(self._model, (args, kwargs))

    def report(self) -> Report:
        """What ran packed in the latest call, what did not, and why. Print it."""
        return self._runner.report

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(f"'AdaptedModule' object has no attribute {name!r}")
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or name == "forward" or name.startswith("_")
        if is_own or "_model" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self._model, name, value)

    def train(self, mode: bool = True) -> AdaptedModule:
        self._model.train(mode)
        return self

    def apply(self, fn: Callable[[Module], None]) -> AdaptedModule:
        self._model.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> AdaptedModule:
        self._model._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._model._load_from_state_dict(*args, **kwargs)

    def _get_name(self) -> str:
        return f"Adapted{self._model._get_name()}"


class AdaptedFunction:
    def __init__(self, fn: Callable[..., Any], runner: Runner) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._runner = fn, runner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runner(self._fn, (args, kwargs))

    def report(self) -> Report:
        """What ran packed in the latest call, what did not, and why. Print it."""
        return self._runner.report


@overload
def adapt(  # type: ignore[overload-overlap]
    model: Module, *, split: Names = (), shared: Names = (), ragged: Ragged = None
) -> AdaptedModule: ...


@overload
def adapt(
    model: Callable[..., Any], *, split: Names = (), shared: Names = (), ragged: Ragged = None
) -> AdaptedFunction: ...


def adapt(
    model: Callable[..., Any], *, split: Names = (), shared: Names = (), ragged: Ragged = None
) -> AdaptedModule | AdaptedFunction:
    """Returns a module, or for a function a function, that gives each image of a RaggedBatch what
    it gets alone, and runs packed whatever a rehearsal shows can be.

    For an `[N, C, H, W]` batch, code that cannot run packed sees each image as `[1, C, H, W]`.
    Its results of `[1, ...]` are joined to `[N, ...]`.

    The result shares the model's parameters and buffers. `split` names, by name or position, the
    arguments that have an entry for each image, and `shared` those that do not. `ragged` chooses
    the ragged dimensions of the results, as for `per_image`. A scalar result is the mean of the
    images' own. `.report()` says what ran packed.
    """
    from torchragged._adapt.runner import Runner  # Only now, as it imports greenlet.

    if not callable(model):
        raise TypeError(f"adapt takes a module or a function, not a {type(model).__name__}")
    if isinstance(model, (AdaptedModule, AdaptedFunction)):
        model = model._model if isinstance(model, Module) else model._fn
    runner = Runner(Splitter(model, split, shared), Joiner(checked_ragged_option(ragged)))
    if isinstance(model, Module):
        return AdaptedModule(model, runner)
    return AdaptedFunction(model, runner)
