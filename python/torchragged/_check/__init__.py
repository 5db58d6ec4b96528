"""`python -m torchragged check`."""
