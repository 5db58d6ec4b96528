"""Completes an op from the compiled module with its fake and its gradient."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling

from torchragged import _backends, _compat  # noqa: F401  (loading the module defines the ops)

Saved = tuple[Any, ...]
Gradients = tuple[torch.Tensor | None, ...]


def refuse_forward_mode(name: str) -> NoReturn:
    raise RuntimeError(f"torchragged::{name} does not support forward-mode derivatives")


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def register(
    name: str,
    fake: Callable[..., Any],
    save: Callable[[Any, Saved, Any], None] | None = None,
    backward: Callable[..., Gradients] | None = None,
) -> Callable[..., Any]:
    """Registers `torch.ops.torchragged.<name>` and returns a quicker way to call it.

    `save(ctx, inputs, output)` keeps what `backward(ctx, saved_tensors, *grads)` needs. That
    returns gradients for the leading inputs; the others get None. Without a `backward`, a call
    that needs a gradient raises, at the latest when the gradient is asked for.
    """
    op = getattr(torch.ops.torchragged, name).default

    def save_context(ctx: Any, inputs: Saved, output: Any) -> None:
        ctx.takes_packed_gradients = True
        if save is not None:
            save(ctx, inputs, output)

    def run_backward(ctx: Any, *grads: torch.Tensor) -> Gradients:
        if backward is None:
            raise RuntimeError(f"torchragged::{name} has no derivative")
        # Unpacking may rerun the user's checkpointed code, which must not happen under the guard.
        saved = ctx.saved_tensors
        with _compat.as_packed():
            results = backward(ctx, saved, *grads)
        return results + (None,) * (len(ctx.needs_input_grad) - len(results))

    def run_forward(ctx: Any, *inputs: Any) -> Any:
        with _compat.below_autograd():
            output = op(*inputs)
        save_context(ctx, inputs, output)
        return output

    torch.library.register_fake(op, fake)
    torch.library.register_autograd(op, run_backward, setup_context=save_context)
    # The same formula at a quarter of the host time that `register_autograd` takes.
    methods = {"forward": staticmethod(run_forward), "backward": staticmethod(run_backward)}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> Any:
        if is_dynamo_compiling():
            return op(*inputs)
        if _compat.in_forward_ad():
            refuse_forward_mode(name)
        if torch.is_grad_enabled():
            for value in inputs:
                if getattr(value, "requires_grad", False):
                    return function.apply(*inputs)
        with _compat.below_autograd():
            return op(*inputs)

    return call
