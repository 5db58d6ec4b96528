"""Walking the tuples, lists and dicts that hold a function's arguments and results.

Dynamo has to trace this, so it leaves the wider range of containers to data/structure.py.
"""

from collections.abc import Callable
from typing import Any


def map_leaves(
    function: Callable[..., Any], *trees: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Applies a function to the leaves that stand in the same place in alike nests."""
    first = trees[0]
    if not isinstance(first, (dict, tuple, list)) or (is_leaf is not None and is_leaf(first)):
        return function(*trees)
    keys = list(first) if isinstance(first, dict) else range(len(first))
    items = [map_leaves(function, *[tree[key] for tree in trees], is_leaf=is_leaf) for key in keys]
    if isinstance(first, dict):
        return type(first)(dict(zip(keys, items)))
    return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
