"""The custom ops, on plain packed tensors."""
