"""`python -m torchragged compare`."""
