"""Wrapping other libraries' functions in a way that can be undone."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from bagtag.compat import imports
from bagtag.compat import like_importlib_bootstrap as frames
from bagtag.compat.functions import wraps_preserving_kind
from bagtag.compat.like_importlib_bootstrap import Wrapper
from bagtag.guard import Guard, warn_once

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import Span

Target = str | tuple[object, str]
"""`"module:Class.name"` or `"module:name"`, or a class or module and the name of its attribute."""


class Patches:
    """The changes that one integration has made."""

    def __init__(self, name: str = "a library") -> None:
        self.active: list[str] = []
        self.missing: list[str] = []
        """The hooks and private names that this version of the library does not have."""
        self.on_native_span_ending: Callable[[Span], object] | None = None
        """Is given each span of the row's `native_scopes` as it ends, and may change it."""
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

    def find(self, target: Target) -> tuple[Any, str, Any] | None:
        """The owner, name and value of `target`. One that is gone is noted in `missing`."""
        try:
            owner, name = _locate(target) if isinstance(target, str) else target
            return owner, name, inspect.getattr_static(owner, name)
        except (ImportError, AttributeError):
            self._note_missing(target)
            return None

    def require(self, target: Target) -> bool:
        """Declare a private name that the integration uses without wrapping it. Gives whether it is there."""
        return self.find(target) is not None

    def wrap(self, target: Target, wrapper: Wrapper) -> None:
        """Pass each call of a function, or of a method of any kind, through `wrapper`."""
        self.wrap_with(target, lambda _: wrapper)

    def wrap_with(self, target: Target, choose: Callable[[Any], Wrapper]) -> None:
        """Like `wrap`, with the wrapper that `choose` gives for the function."""
        if (found := self.find(target)) is None:
            return
        owner, name, original = found
        function = original.__func__ if isinstance(original, classmethod | staticmethod) else original
        if not callable(function):
            self._note_missing(target)
            return
        wrapper = choose(function)
        replacement: Any
        if isinstance(original, classmethod):
            around = frames.around_class_method(original, wrapper, self._enabled)
            replacement = classmethod(wraps_preserving_kind(around, function))
        elif (
            isinstance(owner, type)
            and not isinstance(original, staticmethod)
            and hasattr(original, "__get__")
        ):
            replacement = wraps_preserving_kind(
                frames.around_method(original, wrapper, self._enabled), function
            )
        else:
            replacement = wraps_preserving_kind(
                frames.around_function(function, wrapper, self._enabled), function
            )
            if isinstance(owner, type):
                replacement = staticmethod(replacement)
        self._put(target, owner, name, original, replacement)

    def replace(self, target: Target, make: Callable[[Any], Any]) -> None:
        """Put `make(original)` in place of what is at `target`."""
        if (found := self.find(target)) is not None:
            owner, name, original = found
            self._put(target, owner, name, original, make(original))

    def _put(self, target: Target, owner: Any, name: str, original: Any, replacement: Any) -> None:
        inherited = name not in vars(owner)
        setattr(owner, name, replacement)
        self.active.append(_label(target))

        def undo() -> None:
            if vars(owner).get(name) is not replacement:
                return  # Another library has wrapped it since, and it passes calls straight on.
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self.on_undo(undo)

    def _note_missing(self, target: Target) -> None:
        label = _label(target)
        if label not in self.missing:
            self.missing.append(label)
        warn_once(f"bagtag cannot hook %s in this version of {self._name}; see `bagtag doctor`", label)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        self._enabled.clear()
        while self._undo:
            self._undo.pop()()


def _locate(target: str) -> tuple[object, str]:
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = import_module(module)
    for part in owners:
        owner = getattr(owner, part)
    return owner, name


def _label(target: Target) -> str:
    if isinstance(target, str):
        return target
    owner, name = target
    if isinstance(owner, type):
        return f"{owner.__module__}:{owner.__qualname__}.{name}"
    return f"{getattr(owner, '__name__', type(owner).__name__)}:{name}"
