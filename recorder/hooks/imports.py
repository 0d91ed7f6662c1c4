"""Hooks a module once the job has imported it, so that we need not import it ourselves."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from traceml.recorder.errors import swallow


class _ImportWatch:
    """Finds nothing itself. It has the module's real loader call back when it is done."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback = callback
        self._waiting = True
        self._loader: Any = None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or not self._waiting:
            return None
        self._waiting = False
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._waiting = True
        if spec is not None and spec.loader is not None:
            self._loader = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        # It stays on sys.meta_path, which another thread may be walking.
        self._waiting = False
        _call_back(self._callback, module)


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call back with a module, now or once the job imports it."""
    if (module := sys.modules.get(name)) is None:
        sys.meta_path.insert(0, _ImportWatch(name, callback))
    else:
        _call_back(callback, module)


def _call_back(callback: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        callback(module)
    except AttributeError:
        pass  # a version without what we hook
    except Exception as error:  # noqa: BLE001 - this is inside the job's own import statement
        swallow(error, f"{module.__name__} is not hooked")
