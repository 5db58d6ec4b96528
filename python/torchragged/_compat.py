"""Every private torch API that the package touches, each with its reason.

Eager mode needs only `as_packed`. The rest saves time or serves `torch.compile`.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

# Inside this guard a batch is its packed [P, C] tensor. torch's guide to subclasses uses it.
as_packed = torch._C.DisableTorchFunctionSubclass

# Skips an op's Python autograd kernel where autograd is already dealt with. Only saves time.
below_autograd = getattr(torch._C, "_AutoDispatchBelowAutograd", nullcontext)

# What `isinstance` knows the node of a Python autograd.Function by.
PythonNode = torch.autograd.function.BackwardCFunction


def in_forward_ad() -> bool:
    """Custom ops drop tangents without a word, so ours have to look for themselves."""
    return getattr(forward_ad, "_current_level", -1) >= 0


def has_hooks(module: torch.nn.Module) -> bool:
    """Tracing through a module would drop its hooks, and torch has no public way to ask."""
    return any(value for name, value in vars(module).items() if name.startswith("_forward_"))


def _find(path: str) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


# What F.interpolate and F.adaptive_avg_pool2d call. Only these look for an override in a size.
RESIZERS = {
    _find(f"_C._nn.{name}"): mode
    for name, mode in [
        ("upsample_nearest2d", "nearest"),
        ("_upsample_nearest_exact2d", "nearest-exact"),
        ("upsample_bilinear2d", "bilinear"),
        ("upsample_bicubic2d", "bicubic"),
        ("adaptive_avg_pool2d", "area"),
    ]
}

# The private names that tracing relies on.
TRACING_NEEDS = [
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame._FrameAction.SKIP",
    "_C._is_torch_function_all_disabled",
    "_guards.CompileContext.try_get",
    "_dynamo.symbolic_convert.InstructionTranslator.current_tx",
    "_dynamo.graph_break",
    "_assert_async",
    "_check",
]


def constant_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, less the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_a_frame(function: Function) -> Function:
    """Lets Dynamo inline a function, but not compile it or its callees after a graph break."""
    if all(_find(path) is not None for path in TRACING_NEEDS[:3]):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@constant_while_tracing
def _obstacle() -> str:
    missing = [path for path in TRACING_NEEDS if _find(path) is None]
    if missing:
        raise RuntimeError(
            f"torchragged cannot be compiled under torch {torch.__version__}, which lacks "
            f"torch.{missing[0]}. Run the model without torch.compile, or upgrade torchragged"
        )
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tracer
    # Inside a subgraph, Dynamo hands out plain tensors where batches belong.
    while tracer.parent is not None:
        if "checkpoint" not in str(tracer.source_target).lower():
            return "a RaggedBatch inside an autograd.Function or a control-flow operator"
        tracer = tracer.parent
    return ""


def break_graph(reason: str) -> None:
    """Leaves the current op to eager mode; under `fullgraph=True` that is an error."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(f"torchragged cannot trace {reason}")


def check_traceable() -> None:
    obstacle = _obstacle() if torch.compiler.is_dynamo_compiling() else ""
    if obstacle:
        break_graph(obstacle)


_compile_context = _find("_guards.CompileContext.try_get") or (lambda: None)


def compiler_is_looking() -> bool:
    """The compiler reads a graph input's metadata through the override, and needs the buffer's."""
    return _compile_context() is not None


def assume(condition: bool) -> None:
    """Tells the compiler a fact about symbolic sizes, which it checks when the graph runs."""
    if torch.compiler.is_dynamo_compiling():
        torch._check(condition)


def keep_in_graph(passed: Tensor) -> None:
    """Keeps a check, whose result nothing reads, from being dropped as dead code."""
    torch._assert_async(passed)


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
