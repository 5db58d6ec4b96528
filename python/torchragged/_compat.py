"""The private torch APIs that eager mode touches, each with its reason.

Those of `torch.compile` are in `_dynamo`.
"""

import math
import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, checkpoint

# Inside this guard a batch is its packed [P, C] tensor. torch's guide to subclasses uses it.
as_packed = torch._C.DisableTorchFunctionSubclass

# Skips an op's Python autograd kernel where autograd is already dealt with. Only saves time.
below_autograd = getattr(torch._C, "_AutoDispatchBelowAutograd", nullcontext)

# What `isinstance` knows the node of a Python autograd.Function by.
PythonNode = torch.autograd.function.BackwardCFunction


def in_forward_ad() -> bool:
    """Custom ops drop tangents without a word, so ours have to look for themselves."""
    return getattr(forward_ad, "_current_level", -1) >= 0


# The number of the running backward pass, or -1.
graph_task = torch._C._current_graph_task_id


def dispatch_mode_is_looking() -> bool:
    """Whether a `TorchDispatchMode`, such as the FLOP counter, is running an op of a backward pass.

    It gets the batches that autograd saved, with no handler's guard, and needs their buffers.
    """
    if graph_task() == -1:  # The quicker question comes first.
        return False
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.PythonTLSSnapshot)


def has_dispatch_mode() -> bool:
    """Whether something like the FLOP counter watches each op."""
    if torch._C._len_torch_dispatch_stack() == 0:
        return False
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return not all(getattr(mode, "changes_no_choice", False) for mode in modes)


# The only way to see each op that runs, in the backward pass too.
DispatchMode = _python_dispatch.TorchDispatchMode


def running_node() -> str:
    """The name of the autograd node that this thread is running, if any."""
    node = torch._C._current_autograd_node()
    return "" if node is None else node.name()


def is_view(tensor: Tensor) -> bool:
    """torch has rules of its own for writing to a view that needs a gradient."""
    return tensor._is_view()


def _apply_to_both(module: Any, companion: Any, *args: Any, **kwargs: Any) -> Any:
    """`.to()` for the partly fused models that release 0.1.0 pickled, which name this function."""
    companion._apply(*args, **kwargs)
    return type(module)._apply(module, *args, **kwargs)


def has_hooks(module: torch.nn.Module) -> bool:
    """Tracing through a module would drop its hooks, and torch has no public way to ask."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The two of the forward pass, and then the two of the backward pass."""
    forward = [module._forward_hooks, module._forward_pre_hooks]
    return [*forward, module._backward_hooks, module._backward_pre_hooks]


def has_global_hooks() -> bool:
    """Whether hooks are registered for all modules at once."""
    return bool(torch.nn.modules.module._has_any_global_hook())


def tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps its members. The public views skip None and repeated entries."""
    return [module._parameters, module._buffers, module._modules]


def is_fx_wrapped(function: Any) -> bool:
    """Whether its author asked, with `torch.fx.wrap`, that tracing keep a function whole."""
    key = id(getattr(function, "__globals__", None)), function.__name__
    return key in torch.fx._symbolic_trace._wrapped_fns_to_patch


def shared_empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates in shared memory, as `default_collate` does. `share_memory_` would copy there."""
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape)


def find(path: str) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


# Whether saved-tensor hooks are active; None if not. Only saves time.
saved_tensor_hooks: Any = find("_C._autograd._top_saved_tensors_default_hooks") or (lambda _: True)

# Greenlets share their thread's stack of these, so `adapt` has to swap them.
push_saved_tensor_hooks = find("_C._autograd._push_saved_tensors_default_hooks")
pop_saved_tensor_hooks = find("_C._autograd._pop_saved_tensors_default_hooks")

# The attribute through which `Module.compile` takes over one module's calls. Pickles leave it out.
CALL_OVERRIDE = "_compiled_call_impl"

# The base of every batch norm, timm's too.
BatchNorm = find("nn.modules.batchnorm._BatchNorm")

# How a checkpoint ends its rerun early. It is not a failure.
StopRecomputation = checkpoint._StopRecomputationError

# False inside the `forward` of an autograd.Function.
forward_grad_enabled = find("_C._is_fwd_grad_enabled")
set_forward_grad = forward_ad._set_fwd_grad_enabled


def call_with_hooks(module: torch.nn.Module) -> Any:
    """What `CALL_OVERRIDE` stands in for."""
    return module._call_impl


def in_guard() -> bool:
    """Whether `as_packed` is in force, so that the calls which a mode sees are our own."""
    return not torch._C._is_torch_function_enabled()


def in_backward() -> bool:
    return graph_task() != -1


def mode_depths() -> tuple[int, int, Any]:
    """Changes with every function mode, dispatch mode and `torch.func` transform."""
    transforms = torch._C._functorch.maybe_current_level()
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack(), transforms


# The assertion that timm's layers use, since it survives tracing.
traced_assert = find("_assert")

# Fails on the device, without a wait for it.
assert_async = find("_assert_async")


def is_called_from(function: Any) -> bool:
    """Whether this Python function is the one whose operation has reached a handler's caller."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame is not None and frame.f_code is function.__code__


# What `torch.meshgrid` calls, without asking first, if its tensors come in a list.
meshgrid_of_list = find("_VF.meshgrid")

# What `pack_padded_sequence` calls. Only this looks for an override.
pack_padded_sequence = find("_pack_padded_sequence")

# What nn.TransformerEncoder asks of a padding mask, to choose its path.
mask_suits_nested_tensors = find("_nested_tensor_from_mask_left_aligned")

# What F.interpolate and adaptive averages call. Only these look for an override in a size.
RESIZERS = {
    find(f"_C._nn.{name}"): mode
    for name, mode in [
        *[(f"upsample_nearest{sides}d", "nearest") for sides in (1, 2, 3)],
        *[(f"_upsample_nearest_exact{sides}d", "nearest-exact") for sides in (1, 2, 3)],
        ("upsample_linear1d", "linear"),
        ("upsample_bilinear2d", "bilinear"),
        ("upsample_trilinear3d", "trilinear"),
        ("upsample_bicubic2d", "bicubic"),
        ("_upsample_bilinear2d_aa", "antialiased bilinear"),
        ("_upsample_bicubic2d_aa", "antialiased bicubic"),
        ("_upsample_lanczos2d_aa", "antialiased lanczos"),
        ("adaptive_avg_pool2d", "area"),
        ("adaptive_avg_pool3d", "area"),
    ]
} | {torch.adaptive_avg_pool1d: "area"}
