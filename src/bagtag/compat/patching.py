"""Wrapping other libraries' functions in a way that can be undone."""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from importlib import import_module
from types import FunctionType
from typing import TYPE_CHECKING, Any

from bagtag.compat import imports
from bagtag.compat.functions import wraps_preserving_kind
from bagtag.guard import Guard, warn_once

if TYPE_CHECKING:
    from bagtag.tracing.hooks import Wrapper


class Patches:
    """The changes that one integration has made."""

    def __init__(self, name: str = "a library") -> None:
        self.active: list[str] = []
        self.missing: list[str] = []
        self._name = name
        self._awaited: list[str] = []
        self._undo: list[Callable[[], object]] = []
        # Emptying this disarms the wrappers that others have since wrapped or kept.
        self._enabled = [True]

    def after_import(self, module: str, install: Callable[[], object]) -> None:
        """Call `install` once `module` is loaded, which may be now, or never."""

        def loaded() -> None:
            if self._enabled:
                with Guard(f"hooking {self._name}"):
                    install()

        self._awaited.append(module)
        self.on_undo(lambda: imports.cancel(module, loaded))
        imports.after_import(module, loaded)

    def load_awaited(self, within: str) -> None:
        """Import the modules of package `within` that hooks are waiting for, to see if the hooks fit."""
        for module in self._awaited:
            if module.startswith(f"{within}."):
                self.find(f"{module}:__name__")

    def find(self, target: str) -> tuple[Any, str, Any] | None:
        """The owner, name and value of `"module:Class.name"`. One that is gone is noted in `missing`."""
        module, _, path = target.partition(":")
        *owners, name = path.split(".")
        try:
            owner: Any = import_module(module)
            for part in owners:
                owner = getattr(owner, part)
            return owner, name, inspect.getattr_static(owner, name)
        except (ImportError, AttributeError):
            self.missing.append(target)
            warn_once(f"bagtag cannot hook %s in this version of {self._name}; see `bagtag doctor`", target)
            return None

    def wrap(self, target: str, wrapper: "Wrapper") -> None:
        """Wrap the method at `"module:Class.name"`, or the function at `"module:name"`."""
        enabled = self._enabled

        def wrap_method(original: Any) -> Any:
            def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
                bound = original.__get__(self, type(self))
                return wrapper(bound, self, args, kwargs) if enabled else bound(*args, **kwargs)

            return wraps_preserving_kind(method, original)

        def wrap_function(original: Any) -> Any:
            def function(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, None, args, kwargs) if enabled else original(*args, **kwargs)

            return wraps_preserving_kind(function, original)

        self.replace(target, wrap_method if _is_method(target) else wrap_function)

    def trace(self, target: str, around: Callable[..., Any], begin: Any) -> None:
        """Replace a function or method by `around(original, begin)`, from `tracing.hooks`."""

        def make(original: Any) -> Any:
            def bind_first(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
                return original.__get__(instance, type(instance))(*args, **kwargs)

            # Other libraries' wrappers of a method learn its instance only by being bound.
            is_proxy = _is_method(target) and type(original) is not FunctionType
            return update_wrapper(
                around(bind_first if is_proxy else original, begin, self._enabled), original
            )

        self.replace(target, make)

    def replace(self, target: str, make: Callable[[Any], Any]) -> None:
        """Put `make(original)` in place of what is at `"module:Class.name"`."""
        if (found := self.find(target)) is None:
            return
        owner, name, original = found
        inherited = name not in vars(owner)
        replacement = make(original)
        setattr(owner, name, replacement)
        self.active.append(target)

        def undo() -> None:
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if inherited else setattr(owner, name, original)

        self.on_undo(undo)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        self._enabled.clear()
        while self._undo:
            self._undo.pop()()


def _is_method(target: str) -> bool:
    return "." in target.partition(":")[2]
