"""What serves or patches Dynamo. All of it leans on private parts of torch."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchragged._compat import as_packed, find

Function = TypeVar("Function", bound=Callable[..., Any])

# The override gets this from Dynamo for torch.utils.checkpoint. It exists only once Dynamo does.
TRACED_CHECKPOINT = "tag_activation_checkpoint"

# The private names that tracing relies on.
TRACING_NEEDS = [
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame._FrameAction.SKIP",
    "_C._is_torch_function_all_disabled",
    "_guards.CompileContext.try_get",
    "_dynamo.symbolic_convert.InstructionTranslator.current_tx",
    "_dynamo.variables.TorchInGraphFunctionVariable.torch_function_override_enabled",
    "_dynamo.variables.torch_function.TensorWithTFOverrideVariable.unpack_var_sequence",
    "_dynamo.variables.torch_function.can_dispatch_torch_function",
    "_dynamo.variables.torch_function._flatten_vts",
    "_dynamo.variables.torch_function._get_all_args",
    "_dynamo.exc.unimplemented",
    "_dynamo.exc.RestartAnalysis",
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
    if all(find(path) is not None for path in TRACING_NEEDS[:3]):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


_compile_context = find("_guards.CompileContext.try_get") or (lambda: None)


def _dispatching_functions() -> set[Any]:
    """The functions that look for an override when they run eagerly."""
    spaces = [
        find(f"_C.{name}") for name in ["_VariableFunctions", "_nn", "_fft", "_linalg", "_special"]
    ]
    found = [getattr(space, name) for space in spaces for name in dir(space) if name[:2] != "__"]
    for function in vars(torch.nn.functional).values():
        if inspect.isfunction(function) and "handle_torch_function" in function.__code__.co_names:
            found.append(function)
    return set(found)


def _is_ours(variable: Any) -> bool:
    kind = getattr(variable, "class_type", None) if variable.is_realized() else variable.peek_type()
    return isinstance(getattr(kind, "_plain", None), PlainAlias)


def _ours_in_tuples(variables: Iterable[Any]) -> Iterator[Any]:
    for variable in variables:
        if variable.is_realized() and isinstance(variable, torch._dynamo.variables.TupleVariable):
            yield from filter(_is_ours, variable.items)
            yield from _ours_in_tuples(variable.items)


@functools.cache
def _complete_dynamos_dispatch() -> None:
    """Has Dynamo call our override wherever eager mode does. No other tensor is affected.

    Left alone, it runs `torch.cat((x, y), 1)`, whose batches are in a tuple, and `F.hardswish(x)`,
    which its list of functions lacks, on the packed buffer without a word.
    """
    dispatch = find("_dynamo.variables.torch_function")
    call = find("_dynamo.variables.TorchInGraphFunctionVariable")
    subclass = dispatch.TensorWithTFOverrideVariable
    flatten, enabled = dispatch._flatten_vts, call.torch_function_override_enabled
    unpack, functions = subclass.unpack_var_sequence, _dispatching_functions()

    def flatten_tuples_too(variables: Any) -> Any:
        flat = flatten(variables)
        return [*flat, *_ours_in_tuples(flat)]

    def enabled_for_ours(self: Any, tx: Any, args: Any, kwargs: Any) -> bool:
        return enabled(self, tx, args, kwargs) or (
            self.get_function() in functions
            and dispatch.can_dispatch_torch_function(tx, args, kwargs)
            and any(map(_is_ours, dispatch._get_all_args(args, kwargs)))
        )

    def unpack_unless_ours(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(self):
            why = "torchragged cannot trace iteration over images"
            torch._dynamo.exc.unimplemented(gb_type=why, context="", explanation=why, hints=[])
        return unpack(self, *args, **kwargs)

    dispatch._flatten_vts = flatten_tuples_too
    call.torch_function_override_enabled = enabled_for_ours
    subclass.unpack_var_sequence = unpack_unless_ours


def _prepare_dynamo() -> None:
    missing = [path for path in TRACING_NEEDS if find(path) is None]
    if missing:
        raise RuntimeError(
            f"torchragged cannot be compiled under torch {torch.__version__}, which lacks "
            f"torch.{missing[0]}. Run the model without torch.compile, or upgrade torchragged"
        )
    if not _complete_dynamos_dispatch.cache_info().currsize:
        _complete_dynamos_dispatch()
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


_SIZE_READERS = {Tensor.size, Tensor.stride, Tensor.storage_offset}
# Through these, compiled code fetches symbolic sizes and rebuilds outputs that view an input.
_RUNTIME_HELPERS = {"torch._dynamo.utils", "torch._functorch._aot_autograd.functional_utils"}


def _module_of(frame: Any) -> str | None:
    return frame and frame.f_globals.get("__name__")


def compiler_is_looking(func: Callable[..., Any]) -> bool:
    """The compiler reads a graph input's metadata through the override, and needs the buffer's."""
    if _compile_context() is None:
        return func in _SIZE_READERS and _module_of(sys._getframe(1).f_back) in _RUNTIME_HELPERS
    _prepare_dynamo()
    return True


def assume(condition: bool) -> None:
    """Tells the compiler a fact about symbolic sizes, which it checks when the graph runs."""
    if torch.compiler.is_dynamo_compiling():
        torch._check(condition)


def keep_in_graph(passed: Tensor) -> None:
    """Keeps a check, whose result nothing reads, from being dropped as dead code."""
    torch._assert_async(passed, "the sizes do not match")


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
