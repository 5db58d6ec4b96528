"""Which training library is driving a sampler."""

from torchragged._callers import callers_from

_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")


def under_lightning() -> bool:
    return any(callers_from(*_LIGHTNING))


def accelerate_divides() -> bool:
    """Whether the batches being asked for go to a loader that deals them out to processes."""
    for frame in callers_from("accelerate"):
        caller = frame.f_locals.get("self")
        kinds = {kind.__name__ for kind in type(caller).__mro__}
        if kinds & {"BatchSamplerShard", "DataLoaderDispatcher"}:
            return getattr(getattr(caller, "state", caller), "num_processes", 1) > 1
    return False
