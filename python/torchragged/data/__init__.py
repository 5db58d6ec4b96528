"""From files to batches, and from batches to records. `torchragged` exports the public names."""
