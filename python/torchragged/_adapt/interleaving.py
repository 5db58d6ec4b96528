"""Whether images may take turns in a model at all, which a global variable would spoil."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchragged._adapt.comparison import alike
from torchragged._adapt.functions import FunctionMeetings
from torchragged._adapt.lockstep import Host, Lockstep
from torchragged._adapt.reach import Reach
from torchragged._adapt.rehearsal import Steady, copied, rehearsing
from torchragged._adapt.state import Key
from torchragged._splitting import Call


class Habits(NamedTuple):
    tallies: set[Key]  # What grows with every call, so that the images must share it.
    obstacle: str


def habits_of(fn: Callable[..., Any], calls: Sequence[Call], reach: Reach) -> Habits:
    """Rehearses these calls one after the other, and then in turns."""

    def run(call: Call) -> Any:
        args, kwargs = copied(call)
        return fn(*args, **kwargs)

    alone, watches, tallies = [], [], set()
    for call in calls:
        with rehearsing(reach) as undo, Steady(undo) as watch:
            alone.append(copied(run(call)))
            once = undo.attributes.changes()
            if once:
                run(call)
                twice = undo.attributes.changes()
                tallies |= {k for k in once if k in twice and not alike(once[k].new, twice[k].new)}
        watches.append(watch)
    if any(watch.seeds_itself for watch in watches):
        return Habits(tallies, "the model sets the seed of its random numbers")
    in_turns = None
    with (
        rehearsing(reach) as undo,
        Steady(undo),
        FunctionMeetings(),
        contextlib.suppress(Exception),
    ):
        in_turns = Lockstep(fn, reach, tallies, Host()).run([copied(call) for call in calls])
    if alike(in_turns, alone) or not _is_repeatable(lambda: run(calls[0]), reach):
        return Habits(tallies, "")
    return Habits(tallies, "the images would overwrite each other's global state")


def _is_repeatable(run: Callable[[], Any], reach: Reach) -> bool:
    """Not if it draws from NumPy's generator, say. Then a difference says nothing."""
    with rehearsing(reach) as undo, Steady(undo):
        return alike(run(), run())
