"""What may run packed, and running it so that a failure leaves nothing behind."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from torchragged import _compat
from torchragged._adapt import ambient, trees
from torchragged._adapt.calls import Calls, Layout, widened
from torchragged._adapt.outputs import Form, Outputs
from torchragged._adapt.reach import Reach
from torchragged._adapt.state import Key
from torchragged._adapt.trial import Callee, Proof, check_nothing_kept, prove
from torchragged._adapt.watch import Refusal, Undo, Watch
from torchragged._batch import RaggedBatch
from torchragged._shape.dim import Dim

REHEARSED_IMAGES = 3
_STRIKES = 3  # After so many batches that it could not run packed, a module is no longer tried.


@dataclasses.dataclass
class Verdict:
    layout: Layout
    refusal: str = ""
    strikes: int = 0
    sites: set[Hashable] = dataclasses.field(default_factory=set)
    forms: dict[Hashable, Form] = dataclasses.field(default_factory=dict)

    def add(self, proof: Proof) -> None:
        known = self.forms.setdefault(proof.key, proof.form)
        if [share.axis for share in known] != [share.axis for share in proof.form]:
            raise Refusal("its branches put the images in different dimensions")
        self.sites |= proof.sites


class Success(NamedTuple):
    outputs: Outputs
    form: Form
    assigned: list[Key]


Verdicts = weakref.WeakKeyDictionary[Any, dict[Hashable, Verdict]]


def is_final(error: Exception) -> bool:
    """Whether it is about the run and not about packing, so that it must reach the caller."""
    return isinstance(error, (torch.OutOfMemoryError, MemoryError, _compat.StopRecomputation))


def _reason(error: Exception) -> str:
    if isinstance(error, Refusal):
        return str(error)
    message = str(error).replace(Dim.__name__, Dim.__qualname__)  # The name advises `adapt`.
    first_sentence = message.partition("\n")[0].partition(". ")[0]
    return f"on a batch it raises {type(error).__name__}: {first_sentence}"


class Packer:
    """For one call. What it holds against a module counts only once the call has succeeded, as
    the fault may be the input's."""

    def __init__(self, verdicts: Verdicts, root: dict[Hashable, Verdict], reach: Reach) -> None:
        self.verdicts, self.root, self.reach = verdicts, root, reach
        self.refused: list[tuple[dict[Hashable, Verdict], Hashable]] = []
        self.failed: list[tuple[Verdict, str]] = []

    def close(self, succeeded: bool) -> None:
        if not succeeded:
            for table, key in self.refused:
                del table[key]
        elif not ambient.may_be_replayed():
            for verdict, reason in self.failed:
                verdict.strikes += 1
                verdict.refusal = reason if verdict.strikes >= _STRIKES else ""

    def layouts(self, callee: Callee, exact: list[Layout]) -> list[Layout]:
        """Sides that were ragged before stay so where they agree by chance, as on small feature
        maps they often do. Otherwise each pattern of equal sides would need its own rehearsal."""
        known = self.verdicts.get(callee.owner, {}).values()
        proven = [verdict.layout for verdict in known if not verdict.refusal]
        wide = [functools.reduce(widened, proven, layout) for layout in exact]
        return list(dict.fromkeys([layout for pair in zip(wide, exact) for layout in pair]))

    def run(self, callee: Callee, calls: Calls, checkpointed: bool = False) -> Success:
        """Raises a Refusal if the images have to run it one by one."""
        verdict = self._verdict(callee, calls)
        if verdict.refusal:
            raise Refusal(verdict.refusal)
        undo = Undo(self.reach)
        try:
            success, written = self._attempt(callee, calls, verdict, undo, checkpointed)
        except Exception as error:
            if is_final(error):
                raise
            undo()
            self.failed.append((verdict, _reason(error)))
            raise Refusal(_reason(error)) from None
        success.outputs.arguments.write_back(written)
        return success

    def _verdict(self, callee: Callee, calls: Calls) -> Verdict:
        table = self.root if callee.is_root else self.verdicts.setdefault(callee.owner, {})
        training = getattr(callee.owner, "training", None)
        key = calls.key(), training, ambient.Ambient.now(), self.reach.backward_hooks
        if key in table:
            return table[key]
        images, verdict = calls.sample(REHEARSED_IMAGES), Verdict(calls.layout)
        if sum(calls.rows[image] > 0 for image in images) < 2:
            raise Refusal("too few images have anything for it")
        try:
            verdict.add(prove(callee, calls, images, self.reach))
        except Exception as error:
            if is_final(error):
                raise
            verdict.refusal = _reason(error)
            self.refused.append((table, key))
        table[key] = verdict
        return verdict

    def _attempt(
        self, callee: Callee, calls: Calls, verdict: Verdict, undo: Undo, checkpointed: bool
    ) -> tuple[Success, list[int]]:
        arguments, context = calls.packed(), calls.contexts[0].copy()
        args, kwargs = arguments.call

        def run(*_: Any) -> Any:
            return context.run(callee.run, *args, **kwargs)

        watch = Watch(undo)
        if checkpointed:
            pending = [watch]  # The rerun in the backward pass is not watched.

            def watched_once(*_: Any) -> Any:
                with pending.pop() if pending else contextlib.nullcontext():
                    return run()

            result = checkpoint(watched_once, *trees.tensors(arguments.call), use_reentrant=False)
        else:
            with watch:
                result = run()
        outputs, written = Outputs(arguments, result), arguments.written()
        changes = undo.attributes.changes()
        check_nothing_kept(self.reach, changes, lambda value: isinstance(value, RaggedBatch))
        key = outputs.key()
        if not (watch.sites <= verdict.sites and key in verdict.forms):
            verdict.add(_prove_as_before(callee, calls, undo))
            if not (watch.sites <= verdict.sites and key in verdict.forms):
                raise Refusal("it took a branch that a rehearsal did not")
        outputs.check(verdict.forms[key])
        return Success(outputs, verdict.forms[key], list(changes)), written


def _prove_as_before(callee: Callee, calls: Calls, undo: Undo) -> Proof:
    """For a run that took a new branch: with all of its images, and the attributes that it found,
    so that the rehearsal takes the same branch."""
    changes = undo.attributes.changes()
    undo.attributes.restore()
    try:
        return prove(callee, calls, range(calls.count), undo.reach)
    finally:
        for key, change in changes.items():
            undo.attributes.put(key, change.new)
