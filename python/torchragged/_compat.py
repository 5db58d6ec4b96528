"""Every private torch API that the package touches, each with its reason."""

from contextlib import nullcontext

import torch
from torch.autograd import forward_ad

# Inside this guard a batch is its packed [P, C] tensor. torch's guide to subclasses uses it, and it
# is the one name here that eager mode cannot do without.
as_packed = torch._C.DisableTorchFunctionSubclass

# Skips an op's Python autograd kernel where autograd is already dealt with. Only saves time.
below_autograd = getattr(torch._C, "_AutoDispatchBelowAutograd", nullcontext)


def in_forward_ad() -> bool:
    """Custom ops drop tangents without a word, so ours have to look for themselves."""
    return getattr(forward_ad, "_current_level", -1) >= 0
