"""Whether a module gives each image, packed, what it gives that image alone."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torchragged._adapt import trees
from torchragged._adapt.calls import SHARED, Calls, version
from torchragged._adapt.comparison import close
from torchragged._adapt.outputs import Form, Outputs, first_places
from torchragged._adapt.reach import Reach, storage_of
from torchragged._adapt.rehearsal import Steady, Tracking, copied, rehearsing
from torchragged._adapt.state import Change, Key
from torchragged._adapt.watch import Refusal
from torchragged._shape.dim import Dim
from torchragged._splitting import Call

_GRADIENT_SLACK = 100  # A rounding can put a value on the other side of a ReLU.


class Callee(NamedTuple):
    owner: Any  # The module, or the function.
    function: Callable[..., Any]
    is_root: bool = False

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """One line makes every call, since a Watch notes it if the function is torch's own."""
        return self.function(*args, **kwargs)


class Proof(NamedTuple):
    sites: set[Hashable]
    key: Hashable
    form: Form


def check_nothing_kept(
    reach: Reach, changes: dict[Key, Change], is_derived: Callable[[Any], bool]
) -> None:
    """Code that runs for one image may read an attribute, and must not find the batch's there."""
    for (place, name), change in changes.items():
        is_log = isinstance(reach.places[place], list) and len(change.new) > len(change.old)
        kept = trees.leaves(change.new) if place in reach.owners and not is_log else ()
        if any(isinstance(value, Dim) or is_derived(value) for value in kept):
            raise Refusal(f"it keeps an image's values in {name or 'a variable'}")


def prove(callee: Callee, calls: Calls, images: Sequence[int], reach: Reach) -> Proof:
    """Rehearses on copies of these images' calls. Raises unless they may run packed."""
    contexts = [calls.contexts[image] for image in images]

    def copies() -> Calls:
        each = [copied(calls.each[image]) for image in images]
        return Calls(lambda: each, calls.layout, contexts)

    together = copies()
    with rehearsing(reach) as undo:
        outputs, watch = _run_packed(callee, together, undo, poisoned=False)
        written = outputs.arguments.written()
        check_nothing_kept(reach, undo.attributes.changes(), watch.is_derived)
        if watch.seeds_itself:
            raise Refusal("it sets the seed of its random numbers")
    apart, alone = copies(), []
    for context, call in zip(contexts, apart.each):
        with rehearsing(reach) as undo, Steady(undo):
            alone.append(context.copy().run(_run_alone, callee, call, written))
    form = outputs.form_like(alone)
    outputs.check(form)
    for call, expected in zip(apart.each, alone):
        _check_sharing(outputs, call, expected, callee.is_root)
    results = outputs.each(form)
    if torch.is_grad_enabled() and (watch.has_own_backward or reach.backward_hooks):
        _check_gradients(callee, copies, form, reach)
    outputs.arguments.write_back(written)
    if not all(map(_matches, results, alone)) or not all(
        close(packed, own)
        for place in written
        for packed, own in zip(together.columns[place], apart.columns[place])
    ):
        raise Refusal("its result for a batch differs from that for each image alone")
    proof = Proof(watch.sites, outputs.key(), form)
    for victim in (0, len(images) - 1):
        _check_independence(callee, copies(), victim, proof, alone, reach)
    return proof


def _run_packed(
    callee: Callee, calls: Calls, undo: Any, poisoned: bool
) -> tuple[Outputs, Tracking]:
    arguments = calls.packed()
    own = [leaf for leaf, held in zip(arguments.leaves, calls.layout) if held.kind != SHARED]
    inputs = [leaf for leaf in own if not isinstance(leaf, Dim)]
    args, kwargs = arguments.call
    with Tracking(undo, inputs, sum(calls.rows), poisoned) as watch:
        result = calls.contexts[0].copy().run(callee.run, *args, **kwargs)
    if watch.refusal:
        raise Refusal(watch.refusal)
    return Outputs(arguments, result), watch


def _run_alone(callee: Callee, call: Call, written: list[int]) -> Any:
    given = trees.leaves(call)
    before = list(map(version, given))
    result = callee.run(*call[0], **call[1])
    if any(version(x) != before[place] and place not in written for place, x in enumerate(given)):
        raise Refusal("it writes to an argument of one image, and not to that of a batch")
    return result


def _check_sharing(outputs: Outputs, call: Call, alone: Any, is_root: bool) -> None:
    """The images get copies, so a write to one result would not show in another."""
    if is_root:
        return
    given, results = trees.leaves(call), trees.leaves(alone)
    new = [x for x, first in zip(results, outputs.firsts) if first is None]
    storages = [storage_of(x) for x in trees.tensors(new) if x.numel()]
    if (
        first_places(given, results) != outputs.firsts
        or len(set(storages)) < len(storages)
        or not set(storages).isdisjoint(map(storage_of, trees.tensors(given)))
    ):
        raise Refusal("its result shares memory with an argument or with another result")


def _matches(result: Any, alone: Any) -> bool:
    return all(
        close(own, other)
        if isinstance(own, Tensor) and isinstance(other, Tensor)
        else trees.same(own, other)
        for own, other in zip(trees.leaves(result), trees.leaves(alone))
    )


def _check_independence(
    callee: Callee, calls: Calls, victim: int, proof: Proof, alone: Sequence[Any], reach: Reach
) -> None:
    """NaN in one image shows a leak that equal images, or a weight that is still 0, would hide."""
    for held, column in zip(calls.layout, calls.columns):
        leaf = column[victim]
        if held.kind != SHARED and type(leaf) is Tensor and leaf.is_floating_point():
            leaf.detach().fill_(torch.nan)
    results: Sequence[Any] = alone
    # Code may well refuse NaN, which says nothing about leaks.
    with rehearsing(reach) as undo, contextlib.suppress(Exception):
        outputs = _run_packed(callee, calls, undo, poisoned=True)[0]
        if outputs.key() == proof.key:
            results = outputs.each(proof.form)
            outputs.arguments.write_back(outputs.arguments.written())
    if not all(_matches(results[k], alone[k]) for k in range(calls.count) if k != victim):
        raise Refusal("it mixes the images of a batch")


def _gradients(calls: Calls, run: Callable[[], Sequence[Any]], owner: Any) -> Sequence[Any]:
    own = [column for held, column in zip(calls.layout, calls.columns) if held.kind != SHARED]
    inputs = [*trees.tensors(own), *(owner.parameters() if isinstance(owner, Module) else ())]
    edges = [torch.autograd.graph.get_gradient_edge(x) for x in inputs if x.requires_grad]
    results = [result for result in trees.tensors(run()) if result.requires_grad]
    if not edges or not results:
        return ()
    weights = [torch.arange(x.numel(), device=x.device).cos().to(x).view(x.shape) for x in results]
    return torch.autograd.grad(results, edges, weights, allow_unused=True)


def _check_gradients(callee: Callee, copies: Callable[[], Calls], form: Form, reach: Reach) -> None:
    """Only for backward code of the user's: that of torch's ops follows from their results."""
    apart, together = copies(), copies()

    def alone() -> list[Any]:
        with Steady(undo):
            return [callee.run(*args, **kwargs) for args, kwargs in apart.each]

    def packed() -> list[Any]:
        return _run_packed(callee, together, undo, poisoned=False)[0].each(form)

    with rehearsing(reach) as undo:
        try:
            expected = _gradients(apart, alone, callee.owner)
        except RuntimeError:  # A reentrant checkpoint allows no `autograd.grad`.
            return
    with rehearsing(reach) as undo:
        found = _gradients(together, packed, callee.owner)
    pairs = [pair for pair in zip(found, expected) if pair[0] is not None and pair[1] is not None]
    ours, theirs = (
        ([grad.flatten() for grad in side] for side in zip(*pairs)) if pairs else ([], [])
    )
    if len(found) != len(expected) or (
        pairs and not close(torch.cat(ours), torch.cat(theirs), _GRADIENT_SLACK)
    ):
        raise Refusal("its gradient for a batch differs from that for each image alone")
