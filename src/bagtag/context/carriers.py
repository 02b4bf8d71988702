"""Makes `request_context` on `deps` or `context` answer with the current run's context.

One carrier may serve many runs at once, so it can be neither written nor copied. Instead its class
gets a descriptor, which answers from the run that is reading.
"""

import inspect
import sys
import threading
import typing
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from bagtag.context.model import RequestContext
from bagtag.context.scope import active_state

FIELD = "request_context"

_MISSING: Any = object()
_OURS, _UNTYPED, _THEIRS = range(3)
_kinds: WeakKeyDictionary[type, int] = WeakKeyDictionary()
_patched: WeakKeyDictionary[type, bool] = WeakKeyDictionary()
"""The classes that have the descriptor, and whether each had an attribute of that name before."""
_lock = threading.Lock()


def _running(carrier: object) -> RequestContext | None:
    state = active_state()
    if state is not None:
        for candidate, run in state.carriers:
            if candidate is carrier:
                return run.context  # type: ignore[no-any-return]
    return None


class _Field:
    """Stands in for a class's `request_context`. Outside the carrier's own runs, it changes nothing."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self._stores = inspect.isdatadescriptor(original)

    def __get__(self, carrier: object, owner: type | None = None) -> Any:
        if carrier is not None:
            if (context := _running(carrier)) is not None:
                return context
            if not self._stores and FIELD in getattr(carrier, "__dict__", ()):
                return carrier.__dict__[FIELD]
        if self._original is _MISSING:
            raise AttributeError(FIELD)
        if hasattr(type(self._original), "__get__"):
            return self._original.__get__(carrier, owner)
        return self._original

    def __set__(self, carrier: object, value: object) -> None:
        if self._stores:
            self._original.__set__(carrier, value)
        else:
            carrier.__dict__[FIELD] = value

    def __delete__(self, carrier: object) -> None:
        if self._stores:
            self._original.__delete__(carrier)
        elif carrier.__dict__.pop(FIELD, _MISSING) is _MISSING:
            raise AttributeError(FIELD)


class RunDict(dict[Any, Any]):
    """A run's own dict. It has its own `request_context`, and shares every other key with the caller's."""

    __slots__ = ("shared",)

    def __init__(self, shared: dict[Any, Any]) -> None:
        self.shared: dict[Any, Any] = shared.shared if type(shared) is RunDict else shared
        # C code, such as pydantic's, reads a dict's storage directly.
        dict.update(self, shared)

    def __getitem__(self, key: Any) -> Any:
        return self.get(key) if key == FIELD else self.shared[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        dict.__setitem__(self, key, value)
        if key != FIELD:
            self.shared[key] = value

    def __delitem__(self, key: Any) -> None:
        dict.pop(self, key, None)
        if key != FIELD:
            del self.shared[key]

    def __contains__(self, key: object) -> bool:
        return key == FIELD or key in self.shared

    def __iter__(self) -> Iterator[Any]:
        return iter({**self.shared, FIELD: None})

    def __len__(self) -> int:
        return len(self.shared) + (FIELD not in self.shared)

    # dict's own versions of these would go past the methods above.
    if not typing.TYPE_CHECKING:
        keys, items, values, __eq__ = Mapping.keys, Mapping.items, Mapping.values, Mapping.__eq__
        update, setdefault, popitem = MutableMapping.update, MutableMapping.setdefault, MutableMapping.popitem

    def get(self, key: Any, default: Any = None) -> Any:
        return (_running(self) or super().get(FIELD)) if key == FIELD else self.shared.get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        super().pop(key, None)
        return self[key] if key == FIELD else self.shared.pop(key, *default)

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def prepare(carrier: Any, schema: Any = None) -> tuple[Any, RequestContext | None]:
    """Returns the object to give to the run, and the context that the caller put in it.

    The object is `None` if `carrier` does not take a context, and is to be left as it is.
    """
    if carrier is None:
        return None, None
    if isinstance(carrier, dict):
        if FIELD not in carrier and not (isinstance(schema, type) and _annotation(schema)):
            return None, None
        kind = _kind(schema) if isinstance(schema, type) else _UNTYPED
        value = carrier.get(FIELD)
    else:
        kind = _kind(type(carrier))
        value = getattr(carrier, FIELD, None if kind == _OURS else _MISSING)
    if kind == _OURS and isinstance(value, dict):
        value = RequestContext.model_validate(value)  # It came as JSON, through a server.
    if not isinstance(value, RequestContext) and (value is not None or kind == _THEIRS):
        return None, None  # The application has a `request_context` of its own.
    if isinstance(carrier, dict):
        return RunDict(carrier), value or None
    return carrier if _install(type(carrier)) else None, value or None


def fill(carrier: object, context: RequestContext) -> None:
    """Give a run's own dict its context. Any other carrier asks the run each time that it is read."""
    if type(carrier) is RunDict:
        carrier[FIELD] = context


def _annotation(cls: type) -> tuple[Any, type] | None:
    for base in cls.__mro__:
        if FIELD in (annotations := _annotations(base)):
            return annotations[FIELD], base
    return None


def _annotations(cls: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.get_annotations(cls, format=Format.FORWARDREF)
    return inspect.get_annotations(cls)


def _kind(cls: type) -> int:
    """Whether the class declares the field with bagtag's type, with another one, or with none."""
    if (kind := _kinds.get(cls)) is None:
        annotation, base = _annotation(cls) or (Any, cls)
        holder = type("holder", (), {"__annotations__": {FIELD: annotation}, "__module__": base.__module__})
        try:
            hint = typing.get_type_hints(holder)[FIELD]
        except (NameError, AttributeError, TypeError):  # A name that is imported for type checking only.
            kind = _OURS if "RequestContext" in str(annotation) else _THEIRS
        else:
            options = (hint, *typing.get_args(hint))
            if any(isinstance(option, type) and RequestContext in option.__mro__ for option in options):
                kind = _OURS
            else:
                kind = _UNTYPED if hint in (Any, object, Any | None, object | None) else _THEIRS
        _kinds[cls] = kind
    return kind


def _install(cls: type) -> bool:
    if cls in _patched:
        return True
    with _lock, suppress(TypeError):  # Built-in types cannot be changed.
        original = next((vars(base)[FIELD] for base in cls.__mro__ if FIELD in vars(base)), _MISSING)
        if not isinstance(original, _Field):
            had_its_own = FIELD in vars(cls)
            type.__setattr__(cls, FIELD, _Field(original))
            _patched[cls] = had_its_own
        return True
    return False


def release() -> None:
    """Take the descriptor off every class."""
    with _lock:
        while _patched:
            cls, had_its_own = _patched.popitem()
            if isinstance(field := vars(cls).get(FIELD), _Field):
                if had_its_own:
                    type.__setattr__(cls, FIELD, field._original)
                else:
                    type.__delattr__(cls, FIELD)
