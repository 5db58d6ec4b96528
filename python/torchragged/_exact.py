"""The switch for exact mode. Kernels read it when they run, so no graph or model holds it."""

import os
from contextlib import ContextDecorator

import torch

from torchragged import _C, _backends  # noqa: F401  (torch must be loaded before the module)

# The option counts the reasons to be exact: each open block, and the setting. So blocks that
# overlap in several threads cannot switch the mode off under each other.
_REASONS, _SETTING = "exact", "exact_setting"


def is_exact_mode_enabled() -> bool:
    """Whether the kernels run in exact mode now."""
    return _C.get_option(_REASONS) > 0


def set_exact_mode(enabled: bool) -> None:
    """Switches exact mode on or off for the process. An open `exact_mode` block keeps it on."""
    if not isinstance(enabled, bool):
        raise TypeError(f"torchragged.set_exact_mode takes True or False, not {enabled!r}")
    _refuse_export()
    _C.add_to_option(_REASONS, enabled - _C.set_option(_SETTING, enabled))


class exact_mode(ContextDecorator):
    """A block, or a decorated function, during which every thread runs in exact mode.

    Convolutions then have the accuracy of the direct method, and the forward pass of our kernels
    gives an image the same bits in any batch. A backward pass must run inside the block too.
    """

    def __enter__(self) -> None:
        _refuse_export()
        _C.add_to_option(_REASONS, 1)

    def __exit__(self, *exception: object) -> None:
        _C.add_to_option(_REASONS, -1)


def _refuse_export() -> None:
    if torch.compiler.is_exporting():
        raise RuntimeError(
            "torchragged: an exported program cannot switch exact mode. Take the switch out of "
            "the model, and run the program in exact mode"
        )


_variable = os.environ.get("TORCHRAGGED_EXACT") or "0"
if _variable not in ("0", "1"):
    raise RuntimeError(f"TORCHRAGGED_EXACT={_variable}: expected 0 or 1")
if _variable == "1":
    set_exact_mode(True)
