"""`python -m torchragged compare`. Not part of the public interface."""
