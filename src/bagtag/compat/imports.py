"""Calls a function once a module has been imported.

wrapt does this too, but importing it takes most of the time that set-up is allowed.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from bagtag.compat.forks import new_lock

_waiting: dict[str, list[Callable[[], None]]] = {}
_lock = new_lock()


def after_import(name: str, loaded: Callable[[], None]) -> None:
    with _lock:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        importing = type(spec) in (ModuleSpec, _Importing) and getattr(spec, "_initializing", False)
        if importing or name not in sys.modules:
            _waiting.setdefault(name, []).append(loaded)
            if _finder not in sys.meta_path:
                sys.meta_path.insert(0, _finder)
            if importing:
                spec.__class__ = _Importing
            return
    loaded()


def cancel(name: str, loaded: Callable[[], None]) -> None:
    """Undo `after_import`. With nothing left to wait for, the import hook is removed."""
    with _lock:
        if loaded in _waiting.get(name, ()):
            _waiting[name].remove(loaded)
            if not _waiting[name]:
                del _waiting[name]
        if not _waiting and _finder in sys.meta_path:
            sys.meta_path.remove(_finder)


def _announce(name: str) -> None:
    with _lock:
        waiting = _waiting.pop(name, ())
    for loaded in waiting:
        loaded()


class _Importing(ModuleSpec):
    """For a module that is half imported, as FastAPI is when Starlette has loaded. Its loader is running."""

    def __setattr__(self, key: str, value: object) -> None:
        super().__setattr__(key, value)
        if key == "_initializing" and not value:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            if self.name in sys.modules:
                _announce(self.name)


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Other hooks ask every finder, as this one does. The import lock keeps threads apart here.
        if name not in _waiting or name in self._asking:
            return None
        self._asking.add(name)
        try:
            found = (
                each.find_spec(name, path, target) for each in sys.meta_path if hasattr(each, "find_spec")
            )
            spec = next(filter(None, found), None)
        finally:
            self._asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        if spec.loader is self:
            module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        _announce(spec.name)


_finder = _Finder()
