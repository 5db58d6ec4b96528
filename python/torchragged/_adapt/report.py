"""What ran packed in a call, what did not, and why."""

from typing import Any, NamedTuple


class Entry(NamedTuple):
    name: str  # As in `named_modules()`: empty for the model itself.
    kind: str
    packed: bool
    reason: str


class Report(tuple[Entry, ...]):
    """An entry for each module that the images called, but not for those inside a packed one."""

    __slots__ = ()

    def __str__(self) -> str:
        lines = [
            f"{'packed   ' if entry.packed else 'per image'}  {entry.name or '(model)'} "
            f"({entry.kind}){': ' * bool(entry.reason)}{entry.reason}"
            for entry in self
        ]
        return "\n".join(lines) or "no batch has run yet"


class Notes:
    def __init__(self, names: dict[Any, str], root: Any) -> None:
        self.names, self.root = names, root
        self.entries: dict[Entry, None] = {}

    def add(self, callee: Any, reason: str, caller: Any = None) -> None:
        name = "" if callee is self.root else self.names.get(callee)
        if name is None:  # A function of torch's.
            name = f"{self.names.get(caller, '')}.{callee.__name__}()".lstrip(".")
        kind = getattr(callee, "__name__", type(callee).__name__)
        self.entries[Entry(name, kind, not reason, reason)] = None
