"""What MONAI's MetaTensors hold beside their values, kept while they are items of a batch."""

import copy
import pickle
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchragged import _compat

Entry = tuple[type[Tensor], dict[str, Any]] | None


class Metadata:
    """An entry for each item: its class and its attributes, or None if it was a plain tensor."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries

    def given_to(self, item: Tensor, index: int) -> Tensor:
        entry = self.entries[index]
        if entry is None:
            return item
        with _compat.as_packed():
            twin = item.as_subclass(entry[0])
        vars(twin).update(copy.deepcopy(entry[1]))  # Inverting a transform uses its record up.
        return twin

    def given_to_all(self, items: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.given_to(item, index) for index, item in enumerate(items))

    # As bytes, or a DataLoader's worker would spend a file descriptor on each affine.
    def __getstate__(self) -> bytes:
        return pickle.dumps(self.entries)

    def __setstate__(self, state: bytes) -> None:
        self.entries = pickle.loads(state)
