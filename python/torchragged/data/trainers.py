"""Which training library is driving a sampler. None of them says so, so the call stack is read."""

import inspect
from collections.abc import Iterator
from types import FrameType

_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")


def under_lightning() -> bool:
    return any(_callers_from(*_LIGHTNING))


def accelerate_divides() -> bool:
    """Whether the batches being asked for go to a loader that deals them out to processes."""
    for frame in _callers_from("accelerate"):
        caller = frame.f_locals.get("self")
        kinds = {kind.__name__ for kind in type(caller).__mro__}
        if kinds & {"BatchSamplerShard", "DataLoaderDispatcher"}:
            return getattr(getattr(caller, "state", caller), "num_processes", 1) > 1
    return False


def _callers_from(*packages: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in packages:
            yield frame
