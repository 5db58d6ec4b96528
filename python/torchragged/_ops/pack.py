"""Copying separate CPU images into one packed buffer. It writes in place, and has no derivative."""

import torch

from torchragged import _backends  # noqa: F401  (loading the module defines the op)

pack_into = torch.ops.torchragged.pack_into.default
torch.library.register_fake(pack_into, lambda *_: None)
