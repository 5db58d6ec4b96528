"""Batch images of different sizes without resizing, cropping or padding."""

from torchragged import _backends  # noqa: F401
