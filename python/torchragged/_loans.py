"""Plain tensors that are copies here and views in dense code, such as `x.view(-1)`.

A plain tensor tells nobody of a write. So its version is watched for as long as it or a view of it
lives, and a change is carried to the batch before the batch is next used, or when the tensor dies.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat, _dynamo
from torchragged._origin import (
    Origin,
    Reordered,
    detached,
    origin_at,
    version_of,
    with_copy,
    write_back,
)

# The open loans on each storage, by its id.
OPEN: dict[int, list["_Loan"]] = {}

_ADVICE = "Assign through the batch, as in `x[:, :, 0] = y`, or clone() the tensor first"


class _Loan:
    def __init__(self, lent: Tensor, origin: Origin) -> None:
        self.watched = lent.detach()  # It shares the version, and does not keep `lent` alive.
        self.version = self.watched._version
        self.chain: list[Origin] = []
        link = detached(origin, Tensor.detach)
        while link is not None:
            if link.version[0] is None:
                link.version[0] = version_of(link.source)
            self.chain.append(link)
            link = link.parent
        self.keys = [id(link.source.untyped_storage()) for link in self.chain]
        self.clashed = False
        self.lent, self.had_gradient = weakref.ref(lent), lent.requires_grad

    def settle(self) -> None:
        if self.clashed or self.watched._version == self.version:
            return
        self.version = self.watched._version
        lent = self.lent()
        stale = any(link.version[0] != version_of(link.source) for link in self.chain)
        # Once the tensor is gone, so is what autograd recorded of the write.
        self.clashed = stale or (lent is None and self.had_gradient and torch.is_grad_enabled())
        if self.clashed:
            return
        if lent is not None and self.had_gradient and lent.grad_fn is not lent.history.node:  # type: ignore[attr-defined]
            with torch.enable_grad():
                write_back(with_copy(lent.history.origin, lent))  # type: ignore[attr-defined]
            lent.history = _History(lent.history.origin, lent.grad_fn)  # type: ignore[attr-defined]
        else:
            with torch.inference_mode(self.chain[-1].source.is_inference()), torch.no_grad():
                write_back(self.chain[0])

    def settle_now(self) -> None:
        with _compat.as_packed():
            self.settle()

    def close(self) -> None:
        with _compat.as_packed():
            self.settle()
            if self.clashed:  # The error waits for the batch's next use, if it has one.
                weakref.finalize(self.chain[-1].source.untyped_storage(), self.forget)
                del self.chain, self.watched
            else:
                self.forget()

    def forget(self) -> None:
        for key in self.keys:
            if self in OPEN.get(key, ()):
                OPEN[key].remove(self)
                if not OPEN[key]:
                    OPEN.pop(key, None)


class _History(NamedTuple):
    """What a lent tensor holds, and its loan must not, lest the loan keep the tensor alive."""

    origin: Origin
    node: Any


def settle(values: Tensor) -> None:
    """Carries over what was written to the tensors lent from these values."""
    for loan in tuple(OPEN.get(id(values.untyped_storage()), ())):
        loan.settle()
        if loan.clashed:
            loan.forget()
            raise RuntimeError(
                "a plain tensor that was copied from this RaggedBatch has been written to, but the "
                "write was not carried over: the batch had changed since the copy, or the write's "
                f"gradient is gone. {_ADVICE}"
            )


def settle_sources(origin: Origin | None) -> None:
    while origin is not None:
        settle(origin.source)
        origin = origin.parent


def lend(values: Tensor, origin: Origin | None) -> Tensor:
    """A plain view of a copy, to hand to the user."""
    if origin is None:
        return values
    if is_dynamo_compiling():
        _dynamo.forbid_writes(values, f"a write to this copy of a batch is not traced. {_ADVICE}")
        return values
    if values.is_inference():
        with torch.inference_mode(False):  # For a version to watch.
            lent = torch.empty(0, dtype=values.dtype, device=values.device)
            lent.set_(
                values.untyped_storage(), values.storage_offset(), values.shape, values.stride()
            )
    elif values.requires_grad and torch.is_grad_enabled():
        lent = values.clone()  # With a history of its own, to be carried over with its values.
        origin = origin_at(values, origin, Reordered(None), lent)
    else:
        lent = values.detach()  # Not a view, so that its own views keep it alive.
    loan = _Loan(lent, origin)
    for key in loan.keys:
        OPEN.setdefault(key, []).append(loan)
    weakref.finalize(lent, loan.close).atexit = False
    if not lent.requires_grad:
        # Autograd refuses to record a write to what `unbind` gives, which we would not notice.
        return lent.unsqueeze(0).unbind()[0]
    lent.history = _History(with_copy(origin, None), lent.grad_fn)  # type: ignore[attr-defined]
    view = lent.view_as(lent)
    weakref.finalize(view, loan.settle_now).atexit = False  # While `lent` still has its history.
    return view
