"""Points the compiled module at the kernel libraries that suit this machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch  # noqa: F401  (the compiled module links against it)

from torchragged import _C


def library(name: str) -> Path:
    return Path(_C.__file__).with_name(f"libtorchragged_{name}.so")


def instruction_set() -> str:
    """The best one that this processor runs, unless TORCHRAGGED_CPU names another."""
    available = _C.instruction_sets()
    chosen = os.environ.get("TORCHRAGGED_CPU", available[-1])
    if chosen not in available:
        raise RuntimeError(f"TORCHRAGGED_CPU={chosen}: this processor runs {', '.join(available)}")
    return chosen


def use_defaults() -> None:
    _C.set_backend(cuda=False, path=str(library(instruction_set())))
    if library("cuda").exists():
        _C.set_backend(cuda=True, path=str(library("cuda")))


@contextmanager
def options(**values: int) -> Iterator[None]:
    """Overrides the kernels' own choices in the whole process, for tests and benchmarks."""
    previous = {name: _C.set_option(name, value) for name, value in values.items()}
    try:
        yield
    finally:
        for name, value in previous.items():
            _C.set_option(name, value)


use_defaults()
# Hopper's kernels are opt-in until they have passed on a card.
_C.set_option("wgmma", os.environ.get("TORCHRAGGED_WGMMA") == "1")
