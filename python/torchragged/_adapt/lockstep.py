"""Runs a model once for each image, in greenlets that pause at each call of a child module."""

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import greenlet
from torch.nn import Module

from torchragged import _compat, _dynamo
from torchragged._adapt import ambient, order
from torchragged._adapt.ambient import Ambient
from torchragged._adapt.reach import Reach
from torchragged._adapt.state import Key, Privacy
from torchragged._splitting import Call

ALONE = object()  # The answer to an image that is to make its call itself.


class Request(NamedTuple):
    topic: Hashable  # Images meet if theirs are equal.
    module: Module | None
    run: Callable[..., Any] | None
    call: Any
    ambient: Ambient
    hooks: list[ambient.Hooks]


class Image(greenlet.greenlet):
    request: Request
    result: Any

    def __init__(self, lockstep: "Lockstep", index: int, call: Call) -> None:
        super().__init__()
        self.lockstep, self.index, self.call = lockstep, index, call
        self.gr_context = contextvars.copy_context()
        self.inside: list[Module] = []
        self.progress = order.Progress([], [])

    @_dynamo.never_a_frame
    def run(self, _: Any) -> None:
        self.result = self.lockstep.fn(*self.call[0], **self.call[1])

    def innermost(self) -> Module | None:
        return self.inside[-1] if self.inside else None

    def obstacle(self) -> str:
        """Why it cannot pause here."""
        if self.lockstep.host.obstacle:
            return self.lockstep.host.obstacle
        if ambient.in_autograd_function():
            return "it is called inside an autograd.Function, such as a reentrant checkpoint"
        if self.lockstep.settings != ambient.unswapped() or (
            self.lockstep.stream not in (None, ambient.stream())
        ):
            return "it is called inside a `with` block whose setting the images would share"
        return ""

    def meet(self, topic: Hashable, module: Module | None, run: Any, call: Any) -> Any:
        hooks = ambient.pop_hooks(self.lockstep.hooks)
        self.progress = self.progress.advanced(sys._getframe())
        self.request = Request(topic, module, run, call, Ambient.now(), hooks)
        try:
            with self.lockstep.ambient.applied():
                return self.parent.switch()
        finally:
            del self.request
            ambient.push_hooks([ambient.KEEPING if ambient.is_checkpoint(h) else h for h in hooks])


class _Interceptor:
    """Takes a module's calls while any lockstep has it. Other callers pass straight through."""

    lock = threading.Lock()

    def __init__(self, module: Module) -> None:
        self.module, self.users = module, 0
        self.previous = vars(module).get(_compat.CALL_OVERRIDE)
        self.run = self.previous or _compat.call_with_hooks(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        image = greenlet.getcurrent()
        if not isinstance(image, Image) or self.module not in image.lockstep.reach.names:
            return self.run(*args, **kwargs)
        result = image.lockstep.host.arrive(image, self.module, self.run, (args, kwargs))
        if result is not ALONE:
            return result
        image.inside.append(self.module)
        try:
            return self.run(*args, **kwargs)
        finally:
            image.inside.pop()


@contextlib.contextmanager
def intercepted(modules: Sequence[Module]) -> Iterator[None]:
    taken = []
    try:
        with _Interceptor.lock:
            for module in modules:
                own = vars(module).get(_compat.CALL_OVERRIDE)
                if not isinstance(own, _Interceptor):
                    own = vars(module)[_compat.CALL_OVERRIDE] = _Interceptor(module)
                own.users += 1
                taken.append(own)
        yield
    finally:
        with _Interceptor.lock:
            for own in taken:
                own.users -= 1
                if not own.users and own.previous is None:
                    del vars(own.module)[_compat.CALL_OVERRIDE]
                elif not own.users:
                    vars(own.module)[_compat.CALL_OVERRIDE] = own.previous


class Host:
    """Decides what happens at meetings. This one has every image pause, and then go on alone."""

    def __init__(self, obstacle: str = "") -> None:
        self.obstacle = obstacle  # With one, no image pauses at all.

    def arrive(self, image: Image, module: Module, run: Callable[..., Any], call: Call) -> Any:
        """Runs in the image's greenlet."""
        return ALONE if image.obstacle() else image.meet(module, module, run, call)

    def answer(self, images: list[Image], privacy: Privacy) -> Iterator[Any]:
        """Each image goes on as soon as its answer is yielded."""
        return iter([ALONE] * len(images))


class Lockstep:
    def __init__(self, fn: Callable[..., Any], reach: Reach, tallies: set[Key], host: Host) -> None:
        self.fn, self.reach, self.tallies, self.host = fn, reach, tallies, host
        self.ambient, self.settings = Ambient.now(), ambient.unswapped()
        self.hooks, self.stream = _compat.saved_tensor_hooks(True), ambient.stream()

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """The modules must be `intercepted`."""
        # Inside a reentrant checkpoint, this lets one that an image enters be noticed too.
        with _compat.set_forward_grad(not self.ambient.inference):
            return self._run(calls)

    def _run(self, calls: Sequence[Call]) -> list[Any]:
        images = [Image(self, index, call) for index, call in enumerate(calls)]
        privacy = Privacy(self.reach, self.tallies, len(images))
        try:
            group, answers = images, iter([None] * len(images))
            while group:
                for image, answer in zip(group, answers):
                    with _turn(image, privacy):
                        image.switch(answer)
                group = self._hindmost([image for image in images if not image.dead])
                answers = self.host.answer(group, privacy) if group else answers
        finally:
            for image in filter(None, images):  # Those that still wait leave their `with` blocks.
                while image:
                    with contextlib.suppress(Exception), _turn(image, privacy):
                        image.throw()
            privacy.publish()
        return [image.result for image in images]

    def _hindmost(self, images: list[Image]) -> list[Image]:
        groups: dict[Hashable, list[Image]] = {}
        for image in images:
            groups.setdefault(image.request.topic, []).append(image)
        return functools.reduce(self._earlier, groups.values()) if groups else []

    def _earlier(self, first: list[Image], second: list[Image]) -> list[Image]:
        alike = first[0].inside == second[0].inside
        before = first[0].progress.is_behind(second[0].progress) if alike else None
        if before is None:  # Modules are mostly registered in the order in which they run.
            modules: list[Any] = [None, *self.reach.names]
            own, other = [modules.index(group[0].request.module) for group in (first, second)]
            before = own <= other
        return first if before else second


@contextlib.contextmanager
def _turn(image: Image, privacy: Privacy) -> Iterator[None]:
    privacy.enter(image.index)
    try:
        yield
    except Exception as error:
        blame(error, image.index)
        raise
    finally:
        privacy.leave(image.index)


def blame(error: Exception, index: int) -> None:
    """Names the image in an error, whose type and traceback stay."""
    if len(error.args) <= 1 and str(error) == "".join(map(str, error.args)):
        error.args = (f"image {index}: {error}",)
    if f"image {index}: " not in str(error):  # It makes its own message.
        vars(error).setdefault("__notes__", []).append(f"torchragged.adapt: image {index}")
