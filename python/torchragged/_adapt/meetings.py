"""What happens when images meet: the child runs packed, or each image runs it itself."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module

from torchragged import _compat
from torchragged._adapt import ambient, batch_norm
from torchragged._adapt.calls import Calls, layouts_of
from torchragged._adapt.lockstep import ALONE, Host, Image
from torchragged._adapt.plan import Packer
from torchragged._adapt.report import Notes
from torchragged._adapt.state import Key, Privacy
from torchragged._adapt.trial import Callee
from torchragged._adapt.watch import Refusal
from torchragged._splitting import Call


def _is_light(module: Module) -> bool:
    """One of torch's layers that is a single pass over its input, which packing would triple."""
    if module._modules or not type(module).__module__.startswith("torch.nn."):
        return False
    weights = [weight for weight in module._parameters.values() if weight is not None]
    heavy = any(weight.dim() > 1 for weight in weights) or batch_norm.spans_batch(module)
    return not heavy and not _compat.has_hooks(module)


class Meetings(Host):
    def __init__(self, packer: Packer, notes: Notes) -> None:
        super().__init__()
        self.packer, self.notes = packer, notes

    def arrive(self, image: Image, module: Module, run: Callable[..., Any], call: Call) -> Any:
        if module is image.lockstep.fn and not image.inside:
            return ALONE
        reason = "packing would cost more than it does" if _is_light(module) else image.obstacle()
        if not reason:
            return image.meet(module, module, run, call)
        self.notes.add(module, reason)
        return ALONE

    def answer(self, images: list[Image], privacy: Privacy) -> Iterator[Any]:
        request = images[0].request
        module: Any = request.module
        if request.run is None:
            with _as_for(images[0]):
                results = batch_norm.normalized([image.request.call for image in images])
            return iter(results)
        callee = Callee(module if request.topic is module else request.run, request.run)
        try:
            results = self._packed(images, callee, privacy)
        except Refusal as refusal:
            self.notes.add(callee.owner, str(refusal), module)
            return _each_alone(callee.owner, len(images))
        self.notes.add(callee.owner, "", module)
        return iter(results)

    def _packed(self, images: list[Image], callee: Callee, privacy: Privacy) -> list[Any]:
        first, indices = images[0].request, [image.index for image in images]
        contexts: list[Any] = [image.gr_context for image in images]
        if len(images) == 1:
            raise Refusal("only one image called it")
        if any(image.request.ambient != first.ambient for image in images):
            raise Refusal("the images call it in different grad or autocast modes")
        modules: Any = callee.owner.modules if isinstance(callee.owner, Module) else tuple
        if not privacy.agree(indices, modules()):
            raise Refusal("the images have set its attributes differently")
        if _has_own_variables(contexts[0]) and any(map(_compat.has_hooks, modules())):
            raise Refusal("its hooks may report to a context variable of each image")
        each = [image.request.call for image in images]
        checkpointed = first.ambient.grad and any(map(ambient.is_checkpoint, first.hooks))
        reasons = []
        assigned: list[Key] = []
        layouts = self.packer.layouts(callee, layouts_of(each))
        privacy.enter(indices[0])
        try:
            for layout in layouts:
                with _as_for(images[0]):
                    try:
                        calls = Calls(lambda: each, layout, contexts)
                        outputs, form, assigned = self.packer.run(callee, calls, checkpointed)
                        return outputs.each(form)
                    except Refusal as refusal:
                        reasons.append(str(refusal))
            raise Refusal(reasons[0])
        finally:
            privacy.leave_together(indices, assigned)


def _has_own_variables(context: contextvars.Context) -> bool:
    outer = contextvars.copy_context()
    return any(name not in outer or outer[name] is not value for name, value in context.items())


@contextlib.contextmanager
def _as_for(image: Image) -> Iterator[None]:
    ambient.push_hooks([own for own in image.request.hooks if not ambient.is_checkpoint(own)])
    try:
        with image.request.ambient.applied():
            yield
    finally:
        ambient.pop_hooks(image.lockstep.hooks)


def _each_alone(module: Any, count: int) -> Iterator[Any]:
    """A batch norm that each image calls itself still counts one batch."""
    tracked = module.num_batches_tracked if batch_norm.spans_batch(module) else None
    before = None if tracked is None else tracked.clone()
    for _ in range(count):
        if tracked is not None:
            tracked.copy_(before)
        yield ALONE
