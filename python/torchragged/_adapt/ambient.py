"""The settings that `with` blocks change. They belong to a thread, which its greenlets share."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchragged import _compat
from torchragged._exact import is_exact_mode_enabled

_DEVICES = ("cpu", "cuda")

Hooks = tuple[Any, Any]


class Ambient(NamedTuple):
    """What is swapped at a meeting."""

    inference: bool
    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]

    @staticmethod
    def now() -> "Ambient":
        casts = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES]
        return Ambient(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), tuple(casts))

    def _set(self) -> None:
        torch.set_grad_enabled(self.grad)
        for device, (enabled, dtype) in zip(_DEVICES, self.autocast):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = Ambient.now()
        if before == self:
            yield
            return
        differs = before.inference != self.inference
        with torch.inference_mode(self.inference) if differs else contextlib.nullcontext():
            self._set()
            try:
                yield
            finally:
                before._set()


def unswapped() -> tuple[Any, ...]:
    """The other settings. An image that has changed one does not pause until it is put back."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        _compat.mode_depths(),
        torch.get_default_dtype(),
        is_exact_mode_enabled(),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        (cuda.cudnn_sdp_enabled(), cudnn.enabled, cudnn.deterministic, cudnn.benchmark),
    )


def stream() -> Any:
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None


def in_autograd_function() -> bool:
    """Whether this is in the `forward` of one, as in a reentrant checkpoint."""
    return not _compat.forward_grad_enabled() and not torch.is_inference_mode_enabled()


def may_be_replayed() -> bool:
    """Whether a checkpoint may run this call again, or is doing so, and needs it to be the same."""
    return bool(_compat.saved_tensor_hooks(True)) or _compat.in_backward() or in_autograd_function()


def pop_hooks(down_to: Hooks | None) -> list[Hooks]:
    """Takes off the saved-tensor hooks above these, and returns them outermost first."""
    popped: list[Hooks] = []
    while (top := _compat.saved_tensor_hooks(True)) not in (None, down_to):
        _compat.pop_saved_tensor_hooks()
        popped.insert(0, top)
    return popped


def push_hooks(hooks: list[Hooks]) -> None:
    for pack, unpack in hooks:
        _compat.push_saved_tensor_hooks(pack, unpack)


def is_checkpoint(hooks: Hooks) -> bool:
    return hooks == KEEPING or getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    with _compat.as_packed():
        return tensor.detach(), tensor._version


def _kept(saved: tuple[Tensor, int]) -> Tensor:
    if saved[0]._version != saved[1]:  # Autograd leaves this check to the hooks.
        raise RuntimeError("a tensor that a gradient needs was modified by an inplace operation")
    return saved[0]


# Takes the place of an image's checkpoint from its first meeting on, which a rerun of that image
# alone could not repeat. The packed children get checkpoints of their own.
KEEPING: Hooks = (_keep, _kept)


@contextlib.contextmanager
def with_versions() -> Iterator[None]:
    """For making tensors whose writes must be seen, which inference tensors do not count."""
    with Ambient.now()._replace(inference=False).applied():
        yield
