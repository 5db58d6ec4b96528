"""torchragged against padding, bucketing, a loop and a dense batch. Start at `run.py`."""
