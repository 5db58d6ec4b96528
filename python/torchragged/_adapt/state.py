"""Noticing and undoing what code leaves in attributes, and keeping the images' apart."""

import contextlib
import operator
import types
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

from torch.nn import Module

from torchragged._adapt import trees
from torchragged._adapt.reach import BOOKKEEPING, Reach

Key = tuple[int, Hashable]  # A place's id, and a key in it if it is a dict.
ABSENT = object()


class Change(NamedTuple):
    """For a place that is not a dict, the values are lists of all that it holds."""

    old: Any
    new: Any


def _contents(place: Any) -> list[Any]:
    if not isinstance(place, types.CellType):
        return list(place)
    with contextlib.suppress(ValueError):  # It is empty.
        return [place.cell_contents]
    return []


def _identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Snapshot:
    """It is compared at every switch between images, so the entries of all dicts lie in flat
    lists, which takes no loop in Python."""

    def __init__(self, reach: Reach) -> None:
        self.places, self.attributes = reach.places, reach.attributes
        self.dicts = [place for place in self.places.values() if isinstance(place, dict)]
        self.lengths = list(map(len, self.dicts))
        self.tables: list[dict[Any, Any]] = []
        self.keys: list[Hashable] = []
        for table in filter(None, self.dicts):
            keys = self._keys_of(table)
            self.keys += keys
            self.tables += [table] * len(keys)
        self.values = list(self._values())
        others = [place for place in self.places.values() if not isinstance(place, dict)]
        self.others = [(place, _contents(place)) for place in others]

    def _keys_of(self, table: dict[Any, Any]) -> Collection[Hashable]:
        return table.keys() - BOOKKEEPING if id(table) in self.attributes else dict.keys(table)

    def _values(self) -> Iterator[Any]:
        return map(dict.get, self.tables, self.keys, repeat(ABSENT))

    def changes(self) -> dict[Key, Change]:
        found: dict[Key, Change] = {}
        for place, saved in self.others:
            if not _identical(_contents(place), saved):
                found[id(place), None] = Change(saved, _contents(place))
        lengths = list(map(len, self.dicts))
        if lengths == self.lengths and all(map(operator.is_, self._values(), self.values)):
            return found
        resized = compress(self.dicts, map(operator.ne, lengths, self.lengths))
        touched = {id(table): table for table in resized}
        entries = zip(self.tables, self.keys, self.values)
        for table, key, old in compress(entries, map(operator.is_not, self._values(), self.values)):
            found[id(table), key] = Change(old, dict.get(table, key, ABSENT))
            touched[id(table)] = table
        for table in touched.values():
            known = set(compress(self.keys, map(operator.is_, self.tables, repeat(table))))
            for key in self._keys_of(table):
                if key not in known:
                    found[id(table), key] = Change(ABSENT, table[key])
        return found

    def put(self, key: Key, value: Any) -> None:
        place = self.places[key[0]]
        if isinstance(place, dict):
            if value is ABSENT:
                place.pop(key[1], None)
            else:
                place[key[1]] = value
        elif isinstance(place, types.CellType):
            place.cell_contents = value[0] if value else None
        else:
            place.clear()
            (place.update if isinstance(place, set) else place.extend)(value)

    def restore(self) -> None:
        for key, change in self.changes().items():
            self.put(key, change.old)


class Privacy:
    """Each image sees the model as the call found it, with only its own assignments.

    The exceptions are `tallies`, such as counters and logs, and what only hooks or arguments reach.
    """

    def __init__(self, reach: Reach, tallies: set[Key], count: int) -> None:
        self.reach, self.tallies = reach, tallies
        self.common = Snapshot(reach)
        self.own: list[dict[Key, Change]] = [{} for _ in range(count)]

    def enter(self, image: int) -> None:
        for key, change in self.own[image].items():
            self.common.put(key, change.new)

    def leave(self, image: int) -> None:
        changes = self.common.changes()
        public = [key for key in changes if key in self.tallies or key[0] not in self.reach.owners]
        self.own[image] = self._hide(changes, public)

    def leave_together(self, images: Sequence[int], written: Iterable[Key]) -> None:
        """After code that ran once for all of these, in the state of the first."""
        self._hide(self.common.changes(), written)
        for image in images:
            for key in written:
                self.own[image].pop(key, None)

    def _hide(self, changes: dict[Key, Change], public: Iterable[Key]) -> dict[Key, Change]:
        private = {key: change for key, change in changes.items() if key not in public}
        for key, change in private.items():
            self.common.put(key, change.old)
        if len(private) < len(changes):
            self.common = Snapshot(self.reach)
        return private

    def agree(self, images: Sequence[int], modules: Iterable[Module]) -> bool:
        """Whether these images have left these modules in the same state."""
        keys = {key for image in images for key in self.own[image]}
        inside = set(modules) if keys else set()
        for key in keys:
            if not inside.isdisjoint(self.reach.owners[key[0]]):
                first, *others = [self.own[image].get(key) for image in images]
                if first is None or not all(own and _equal(first.new, own.new) for own in others):
                    return False
        return True

    def publish(self) -> None:
        """Leaves each module as the last image to change it did, since a mix of two images'
        attributes may be a state that its code never makes. Added entries are all kept."""
        owners = self.reach.owners
        last = {owners[key[0]][0]: image for image, own in enumerate(self.own) for key in own}
        for image, own in enumerate(self.own):
            for key, (old, new) in own.items():
                place = self.reach.places[key[0]]
                if isinstance(place, list) and _identical(old, new[: len(old)]):
                    place.extend(new[len(old) :])
                elif last[owners[key[0]][0]] == image or (
                    old is ABSENT and key[0] not in self.reach.internal
                ):
                    self.common.put(key, new)


def _equal(first: Any, second: Any) -> bool:
    pairs = map(trees.same, trees.leaves(first), trees.leaves(second))
    return trees.outline(first) == trees.outline(second) and all(pairs)
