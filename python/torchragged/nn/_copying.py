"""A deep copy of a model that behaves as the model does."""

import copy
from collections.abc import Iterable, MutableMapping, MutableSequence, MutableSet
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from torchragged.nn._guards import CODE, reachable


def _is_state(value: Any) -> bool:
    container = isinstance(value, (MutableMapping, MutableSequence, MutableSet))
    return container or (hasattr(value, "__dict__") and not isinstance(value, CODE))


def copy_model(model: nn.Module, as_none: Iterable[Any] = ()) -> nn.Module:
    """`deepcopy` would part a parameter from its views, and leave closures on the original."""
    memo: dict[int, Any] = dict.fromkeys(map(id, as_none))
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:
            memo[id(parameter)] = nn.Parameter(copy.deepcopy(parameter.detach(), memo), False)

    held = reachable(model, through_functions=False)
    owned = {key for key, value in held.items() if _is_state(value)}
    functions = [
        value
        for value in reachable(model).values()
        if isinstance(value, FunctionType)
        and "<" in value.__qualname__  # The others are pickled by name, and must stay themselves.
        and not owned.isdisjoint(reachable(value))
    ]
    owned.update(map(id, functions))
    cells: dict[int, tuple[CellType, Any]] = {}

    def rebound(cell: CellType) -> CellType:
        if cell == CellType() or id(cell.cell_contents) not in owned:
            return cell
        return cells.setdefault(id(cell), (CellType(), cell.cell_contents))[0]

    for function in functions:
        closure = tuple(map(rebound, function.__closure__ or ()))
        memo[id(function)] = FunctionType(function.__code__, function.__globals__, closure=closure)
    with torch.no_grad():  # A scripted layer copies its parameters with `clone`.
        result = copy.deepcopy(model, memo)

    def copied(value: Any) -> Any:
        return memo.get(id(value), value)

    for cell, contents in cells.values():
        cell.cell_contents = copied(contents)
    for function in functions:
        twin = copied(function)
        vars(twin).update(vars(function))
        twin.__defaults__ = tuple(map(copied, function.__defaults__ or ()))
        twin.__kwdefaults__ = {k: copied(v) for k, v in (function.__kwdefaults__ or {}).items()}
    return result
