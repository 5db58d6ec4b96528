"""What serves or patches Dynamo. All of it leans on private parts of torch."""

import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchragged._callers import HOW_TO_EXPORT
from torchragged._compat import as_packed, find
from torchragged._dynamo import patches, readiness

Function = TypeVar("Function", bound=Callable[..., Any])

# The override gets this from Dynamo for torch.utils.checkpoint. It exists only once Dynamo does.
TRACED_CHECKPOINT = "tag_activation_checkpoint"


def constant_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, less the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_a_frame(function: Function) -> Function:
    """Lets Dynamo inline a function, but not compile it or its callees after a graph break."""
    if all(find(path) is not None for path in readiness.FRAME_NEEDS):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


compile_context = find("_guards.CompileContext.try_get") or (lambda: None)


def _prepare_dynamo() -> None:
    if not patches.install.cache_info().currsize:
        readiness.check()
        patches.install()
        # What has been traced so far may have passed over the override.
        raise torch._dynamo.exc.RestartAnalysis(restart_reason="the first RaggedBatch")


def _translator() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()


@constant_while_tracing
def enter_subgraph() -> None:
    """Allows batches in the subgraph being traced, which must take and return only their parts."""
    _translator().output.current_tracer.takes_batches = True
    # Dynamo turns overrides off while it traces one, and the user's code needs them.
    _translator().symbolic_torch_function_state.torch_function_subclass_enabled = True


@constant_while_tracing
def _obstacle() -> str:
    _prepare_dynamo()
    tracer = _translator().output.current_tracer
    # Inside any other subgraph, Dynamo hands out plain tensors where batches belong.
    if tracer.parent is None or hasattr(tracer, "takes_batches"):
        return ""
    return "a RaggedBatch inside an autograd.Function or a control-flow operator"


def break_graph(reason: str) -> None:
    """Leaves the current op to eager mode; under `fullgraph=True` that is an error."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(f"torchragged cannot trace {reason}")


def check_traceable() -> None:
    obstacle = _obstacle() if torch.compiler.is_dynamo_compiling() else ""
    if obstacle:
        break_graph(obstacle)


@constant_while_tracing
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def check_graph_input() -> None:
    """An exported program would hold the example batch as a constant, and ignore its input."""
    if is_exporting():
        break_graph(f"a RaggedBatch as the input of an exported program. {HOW_TO_EXPORT}")


_SIZE_READERS = {Tensor.size, Tensor.stride, Tensor.storage_offset}
# Through these, compiled code fetches symbolic sizes and rebuilds outputs that view an input.
_RUNTIME_HELPERS = {"torch._dynamo.utils", "torch._functorch._aot_autograd.functional_utils"}


def _module_of(frame: Any) -> str | None:
    """Past any modes, such as that of `with torch.device(...)`."""
    while frame and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame and frame.f_globals.get("__name__")


def compiler_is_looking(func: Callable[..., Any]) -> bool:
    """The compiler reads a graph input's metadata through the override, and needs the buffer's."""
    if compile_context() is None:
        return func in _SIZE_READERS and _module_of(sys._getframe(1).f_back) in _RUNTIME_HELPERS
    _prepare_dynamo()
    return True


def assume(condition: bool) -> None:
    """Tells the compiler a fact about symbolic sizes, which it checks when the graph runs."""
    if torch.compiler.is_dynamo_compiling():
        torch._check(condition)


def as_text(size: int, symbol: str = "?") -> str:
    """A size for a message. Formatting a symbolic one would tie the graph to its value."""
    tracing = torch.compiler.is_dynamo_compiling()
    if tracing and not torch.fx.experimental.symbolic_shapes.has_static_value(size):
        return symbol
    return f"{size}"


def keep_in_graph(passed: Tensor) -> None:
    """Keeps a check, whose result nothing reads, from being dropped as dead code."""
    if torch.compiler.is_dynamo_compiling():
        torch._assert_async(passed, "the sizes do not match")


def forbid_writes(tensor: Tensor, message: str) -> None:
    """Has the compilation fail with this message if the graph goes on to write to the tensor."""
    torch._dynamo.comptime.comptime(_watch_for_writes)


def _watch_for_writes(context: Any) -> None:
    fake, message = context.get_local("tensor").as_fake(), context.get_local("message")
    version = fake._version

    def check(graph: Any) -> None:
        if fake._version != version:
            raise NotImplementedError(f"torchragged: {message.as_python_constant()}")

    _translator().output.add_graph_finalizer(check)


def new_dynamic_size() -> Any:
    """A size that only the running graph knows. Dynamo permits one only under `fullgraph=True`."""
    context = torch.library.get_ctx()
    environment = context._shape_env
    if environment is None or environment.allow_dynamic_output_shape_ops:
        return context.new_dynamic_size(min=1)
    settings = environment.settings
    environment.settings = replace(settings, allow_dynamic_output_shape_ops=True)
    try:
        return context.new_dynamic_size(min=1)
    finally:
        environment.settings = settings


_FIRST_AXIS = {0}


def mark_rows_dynamic(tensor: Any) -> None:
    """`maybe_mark_dynamic(tensor, 0)`, so that the first graph already serves every batch."""
    tensor._dynamo_weak_dynamic_indices = _FIRST_AXIS
    tensor._has_dynamo_dim_marking = True


class PlainAlias:
    """A descriptor that gives Dynamo a plain alias of a subclass to take as its graph input.

    AOTAutograd rejects the subclass itself. Dynamo would inline a `property`, but runs this.
    """

    _held = threading.local()

    @never_a_frame
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        with as_packed(), torch.enable_grad():
            tensor._consume()  # type: ignore[attr-defined]
            alias = Tensor.as_subclass(tensor, Tensor)
        mark_rows_dynamic(alias)
        # Guards tell inputs apart by address, so aliases have to outlive one run of the guards.
        if torch._C._is_torch_function_all_disabled():
            self._held.__dict__.setdefault("aliases", []).append(alias)
        else:
            self._held.__dict__.clear()
        return alias

    def __set__(self, tensor: Tensor, value: None) -> None:
        """Tracing assigns None to a batch that it made, to tell it from a graph input."""
