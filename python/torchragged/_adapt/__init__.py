"""`torchragged.adapt`. docs/architecture.md says how its parts fit together."""
