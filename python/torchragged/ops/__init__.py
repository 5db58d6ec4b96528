"""The custom ops, on plain packed tensors. Not part of the public interface."""
