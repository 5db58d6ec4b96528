"""One call of an adapted model, from the user's arguments to the joined result."""

import contextvars
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin

from torchragged import _dynamo
from torchragged._adapt import batch_norm, trees
from torchragged._adapt.arguments import Batch, Splitter
from torchragged._adapt.calls import Calls, traits_of
from torchragged._adapt.functions import FunctionMeetings
from torchragged._adapt.interleaving import Habits, habits_of
from torchragged._adapt.lockstep import Host, Lockstep, blame, intercepted
from torchragged._adapt.meetings import Meetings
from torchragged._adapt.plan import Packer, Verdict, Verdicts, is_final
from torchragged._adapt.reach import Reach
from torchragged._adapt.report import Notes, Report
from torchragged._adapt.results import Joiner
from torchragged._adapt.trial import Callee
from torchragged._adapt.watch import Refusal
from torchragged._splitting import Call

# A call rehearses on the model itself and swaps its attributes, so threads take turns at a model.
_LOCKS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Runner:
    def __init__(self, splitter: Splitter, joiner: Joiner) -> None:
        self.splitter, self.joiner = splitter, joiner
        self.root_verdicts: dict[Hashable, Verdict] = {}
        self.verdicts = Verdicts()
        self.habits: dict[Hashable, Habits] = {}
        self.report = Report()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy rehearses anew, as a plan holds for the code and the modules that it saw."""
        return Runner, (self.splitter, self.joiner)

    @_dynamo.never_a_frame
    def __call__(self, fn: Callable[..., Any], call: Call) -> Any:
        _dynamo.break_graph("adapt")
        batch = self.splitter(fn, call)
        if batch is None:
            return fn(*call[0], **call[1])
        model = fn if isinstance(fn, Module) else next(iter(Reach(fn, call).names), self)
        with _LOCKS.setdefault(model, threading.RLock()):
            reach = Reach(fn, call)
            _check_modules(reach)
            packer, notes = Packer(self.verdicts, self.root_verdicts, reach), Notes(reach.names, fn)
            succeeded = False
            try:
                result = self._run(fn, batch, packer, notes)
                succeeded = True
                return result
            finally:
                packer.close(succeeded)
                self.report = Report(notes.entries)

    def _run(self, fn: Callable[..., Any], batch: Batch, packer: Packer, notes: Notes) -> Any:
        try:
            if batch.count == 1:
                raise Refusal("the batch has one image")
            contexts = [contextvars.copy_context()] * batch.count
            calls = Calls(batch.each, batch.layout(), contexts, batch.whole)
            outputs, form, _ = packer.run(Callee(fn, fn, is_root=True), calls)
        except Refusal as refusal:
            reason = str(refusal)
        else:
            notes.add(fn, "")
            return self.joiner.of_batch(outputs, form, batch.inputs())
        each = batch.each()
        if batch.count == 1:
            notes.add(fn, reason)
            results = [_run_only_image(fn, each[0])]
        else:
            with intercepted(list(packer.reach.names)):
                results = self._run_in_turns(fn, each, packer, notes, reason)
        batch.write_back()
        return self.joiner.of_images(results, batch.inputs())

    def _run_in_turns(
        self, fn: Callable[..., Any], each: list[Call], packer: Packer, notes: Notes, reason: str
    ) -> list[Any]:
        reach = packer.reach
        habits = self._habits(fn, each, reach)
        notes.add(fn, habits.obstacle or reason)
        host = Host(habits.obstacle) if habits.obstacle else Meetings(packer, notes)
        with FunctionMeetings():
            return Lockstep(fn, reach, habits.tallies, host).run(each)

    def _habits(self, fn: Callable[..., Any], each: Sequence[Call], reach: Reach) -> Habits:
        args, kwargs = each[0]
        pair = _smallest_and_most_unlike(each)
        key = (
            _differences(*pair),
            tuple(map(traits_of, args)),
            tuple((name, traits_of(value)) for name, value in kwargs.items()),
            tuple(module.training for module in reach.names),
        )
        if key not in self.habits:
            try:
                self.habits[key] = habits_of(fn, pair, reach)
            except Exception as error:
                if is_final(error):
                    raise
                # The real run will raise it too, and name the image.
                return Habits(set(), "")
        return self.habits[key]


def _differences(first: Call, second: Call) -> tuple[bool, ...]:
    """In the sizes of their first tensors. Images that agree cannot upset each other's sizes."""
    shapes = [[x.shape for x in trees.tensors(call)[:1]] for call in (first, second)]
    return tuple(a != b for own, other in zip(*shapes) for a, b in zip(own, other))


def _smallest_and_most_unlike(each: Sequence[Call]) -> list[Call]:
    smallest, *others = sorted(each, key=lambda call: sum(x.numel() for x in trees.tensors(call)))
    return [smallest, max(others, key=lambda call: sum(_differences(smallest, call)))]


def _run_only_image(fn: Callable[..., Any], call: Call) -> Any:
    try:
        return fn(*call[0], **call[1])
    except Exception as error:
        blame(error, 0)
        raise


def _check_modules(reach: Reach) -> None:
    batch_norm.check_can_span(reach.names)
    for module, name in reach.names.items():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            raise TypeError("adapt goes inside: write DistributedDataParallel(adapt(model))")
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            raise RuntimeError(
                f"adapt: the lazy module {name!r} has no weights yet. Run one image through it"
            )
