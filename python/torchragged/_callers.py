"""Which library a call comes from, and what to tell its user. None of them says who it is, so the
call stack is read."""

import inspect
from collections.abc import Iterator
from types import FrameType

import torch
from torch.compiler import is_dynamo_compiling

HOW_TO_EXPORT = (
    "Pass strict=True to torch.export.export, and export a wrapper that takes x.values() and "
    "x.image_sizes and calls RaggedBatch.from_packed, as docs/compile.md shows"
)
_EXPORTING = (
    f"torch.export's default mode cannot take a RaggedBatch, or a view of one. {HOW_TO_EXPORT}. "
    "For a dense program, clone() the example"
)
_GATHERING = (
    "Trainers and process groups gather only plain tensors: hand them "
    "x.flatten(1).to_padded(-100) and x.image_sizes, as docs/trainers.md shows for Trainer.predict"
)
_ADVICE = {
    "accelerate.utils.operations": _GATHERING,
    "torch._subclasses.meta_utils": _EXPORTING,
    "torch.distributed.distributed_c10d": _GATHERING,
    "transformers.trainer_pt_utils": _GATHERING,
}


def stack() -> Iterator[tuple[str, FrameType]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield str(frame.f_globals.get("__name__")), frame


def callers_from(*packages: str) -> Iterator[FrameType]:
    return (frame for module, frame in stack() if module.partition(".")[0] in packages)


def advice(usual: str) -> str:
    """For a refusal. Where it comes from a library's plumbing, `adapt` would not help."""
    if is_dynamo_compiling():
        return usual
    others = (
        name for name, _ in stack() if not name.startswith(("torchragged.", "torch.overrides"))
    )
    return _ADVICE.get(next(others, ""), usual)


def check_exporter() -> None:
    """Before a batch is made. A fake tensor cannot become one, and TorchScript would record the
    example's sizes as constants."""
    if is_dynamo_compiling():
        return
    if torch.compiler.is_exporting():
        raise NotImplementedError(
            f"torch.export's default mode cannot trace a RaggedBatch. {HOW_TO_EXPORT}"
        )
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        raise NotImplementedError(
            "ONNX has no operators for a RaggedBatch. Export the model itself, with a dense "
            "example of dynamic height and width, and run that on one image at a time"
        )
