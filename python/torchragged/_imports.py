"""Acting on a module that is too slow to import for everyone, or that may not be installed."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_ACTIONS: dict[str, Callable[[ModuleType], None]] = {}


class _ActOnImport:
    """A finder for `sys.meta_path` that leaves every module without an action to the others."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name in _ACTIONS else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                _ACTIONS[name](module)

            spec.loader.exec_module = execute_and_act
        return spec


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` with a module once the program has imported it, which may be now."""
    if name in sys.modules:
        return action(sys.modules[name])
    if not _ACTIONS:
        sys.meta_path.insert(0, _ActOnImport)
    _ACTIONS[name] = action
