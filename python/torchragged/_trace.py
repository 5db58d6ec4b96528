"""Prints which kernel each call takes, and which calls copy."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from torch import Tensor

from torchragged import _C, _compat
from torchragged._batch import RaggedBatch
from torchragged._callers import stack
from torchragged._subclass import name_of

_COPIES = {
    "cat",
    "clone",
    "copy_",
    "pack_into",
    "pixel_shuffle",
    "reframe",
    "reframe3d",
    "strided_copy",
}
_SYMBOL_PREFIX = "torchragged_"
_UNREMARKABLE = "PrepareStream"


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _origin() -> tuple[str, str]:
    """The user's line, and the call of ours that it is in. The latter is empty if there is none."""
    call = ""
    for module, frame in stack():
        package, name = module.partition(".")[0], frame.f_code.co_name
        if name == "__torch_function__" and package == "torchragged":
            call = name_of(frame.f_locals["func"])
        elif package == "torchragged":
            if module != __name__ and name != "forward" and name[0].isalpha():
                call = name
        elif package != "torch" and not frame.f_code.co_filename.startswith("<"):
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}", call
    return "", call


def _kernels(notes: list[str]) -> str:
    words = [
        note.removeprefix(_SYMBOL_PREFIX) if note.startswith(_SYMBOL_PREFIX) else f"({note})"
        for note in notes
    ]
    return " ".join(word for word in words if word != _UNREMARKABLE)


class _Printer(_compat.DispatchMode):
    changes_no_choice = True

    def __init__(self, file: TextIO | None) -> None:
        super().__init__()
        self.file = file

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _C.take_notes()
        with _compat.as_packed():
            result = func(*args, **kwargs or {})
            self._print(func, list(_tensors(args)), list(_tensors([result])), _C.take_notes())
        return result

    def _print(self, op: Any, given: list[Tensor], made: list[Tensor], notes: list[str]) -> None:
        name = op.overloadpacket.__name__
        # Sizes are integers, and arithmetic on them is no kernel of interest.
        data = [x for x in given if isinstance(x, RaggedBatch) or x.is_floating_point()]
        if not notes and (op.is_view or not data or "empty" in name or name == "_unsafe_view"):
            return
        line, call = _origin()
        if node := _compat.running_node():
            call = node if op.namespace == "torchragged" or RaggedBatch in map(type, given) else ""
        if not call and not notes:
            return
        main = (data or given)[0]
        text = _kernels(notes) or f"{'torch' if op.namespace == 'aten' else op.namespace}'s {name}"
        text += f" on {list(main.shape)} {str(main.dtype).removeprefix('torch.')}"
        if name in _COPIES:
            text += f", copied {(made or given)[0].nbytes:,} bytes"
        words = filter(None, ["torchragged:", line, f"{call or name}:", text])
        print(*words, file=self.file or sys.stderr)


@contextmanager
def trace(file: TextIO | None = None) -> Iterator[None]:
    """Prints a line for each kernel that runs on a batch, and says which of them are copies.

    It follows this thread and its backward passes. The lines go to `file`, or to standard error.
    """
    _C.count_note_readers(1)
    try:
        with _Printer(file):
            yield
    finally:
        _C.count_note_readers(-1)


if os.environ.get("TORCHRAGGED_TRACE") == "1":
    _C.count_note_readers(1)
    _Printer(None).__enter__()
