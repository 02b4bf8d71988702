"""Makes `request_context` on `deps` or `context` answer with the current run's context.

One carrier may serve many runs at once, so it can be neither written nor copied. Instead its class
gets a descriptor, which answers from the run that is reading. `dict` cannot be given one, so a run
gets a `RunDict` in place of a plain dict.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from functools import cached_property
from types import MethodType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from bagtag import runtime
from bagtag.compat.forks import new_lock
from bagtag.context.declarations import Declared, declared_type
from bagtag.context.model import CARRIER_FIELD, RequestContext, parse_claim
from bagtag.context.scope import active_state

FIELD = CARRIER_FIELD

_BY_STORED_VALUE = ("__eq__", "__ne__", "__hash__", "__lt__", "__le__", "__gt__", "__ge__", "__getstate__")


class _Absent(Enum):
    """An enum, so that it is still itself when cloudpickle has copied a class with its descriptors."""

    ABSENT = "absent"


_ABSENT = _Absent.ABSENT

_declared: WeakKeyDictionary[type, Declared] = WeakKeyDictionary()
_patched: WeakKeyDictionary[type, None] = WeakKeyDictionary()
_lock = new_lock()
_suspended = ContextVar("bagtag.carriers_suspended", default=False)


def prepare(carrier: Any, schema: Any = None) -> tuple[Any, RequestContext | None]:
    """Returns the object to give to the run, and the context that the caller put in it.

    The object is `None` if `carrier` does not take a context, and is to be left as it is.
    """
    if carrier is None:
        return None, None
    declared = _declared_by(type(carrier))
    if isinstance(carrier, dict):
        if declared is Declared.UNTYPED and isinstance(schema, type):
            declared = _declared_by(schema)
        value = carrier.get(FIELD)
    else:
        value = _attribute_of(carrier, declared)

    if not isinstance(value, RequestContext):
        if declared is not Declared.OURS:
            return None, None
        value = parse_claim(value) if isinstance(value, dict) else None
    if "carriers" not in runtime.current.patches:
        return None, value or None  # The user has switched that row off.
    if type(carrier) in (dict, RunDict):
        return RunDict.of(carrier), value or None
    if _install(type(carrier)):
        return carrier, value or None
    return None, value or None


def fill(carrier: object, context: RequestContext) -> None:
    """Give a run's own dict its context. Any other carrier asks the run each time that it is read."""
    if type(carrier) is RunDict:
        carrier[FIELD] = context


@contextmanager
def suspended() -> Iterator[None]:
    """A `with` block in which every carrier shows only what the application stored, for serialising one."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def release() -> None:
    """Put every class back as it was."""
    with _lock:
        while _patched:
            cls, _ = _patched.popitem()
            for name, attribute in list(vars(cls).items()):
                if isinstance(attribute, _Replacement) and attribute.inherited:
                    type.__delattr__(cls, name)
                elif isinstance(attribute, _Replacement):
                    type.__setattr__(cls, name, attribute.original)


def _declared_by(cls: type) -> Declared:
    declared = _declared.get(cls)
    if declared is None:
        declared = _declared[cls] = declared_type(cls, FIELD)
    return declared


def _attribute_of(carrier: object, declared: Declared) -> object:
    if declared is Declared.OTHER:
        attribute = inspect.getattr_static(type(carrier), FIELD, None)
        if isinstance(attribute, property | cached_property):
            return None  # It is the application's own, and reading it may do something.
    try:
        return getattr(carrier, FIELD, None)
    except Exception:
        return None


def _running(carrier: object) -> RequestContext | None:
    """The context of the innermost run here that was given `carrier`."""
    state = active_state()
    if state is not None and not _suspended.get():
        for candidate, run in state.carriers:
            if candidate is carrier:
                return run.context
    return None


def _install(cls: type) -> bool:
    """Returns false for a built-in class, which cannot be changed."""
    if cls in _patched:
        return True
    replacements = _FOR_DICTS if issubclass(cls, dict) else _FOR_OBJECTS
    with _lock:
        for name, replacement in replacements.items():
            original = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _ABSENT)
            if isinstance(original, _Replacement) or not replacement.is_needed_for(original):
                continue
            try:
                type.__setattr__(cls, name, replacement(original, inherited=name not in vars(cls)))
            except TypeError:
                return False
        _patched[cls] = None
    return True


class _Replacement:
    """Stands in a class for one of its attributes. Outside the carrier's own runs, it changes nothing."""

    def __init__(self, original: Any, *, inherited: bool) -> None:
        self.original = original
        self.inherited = inherited
        self.stores_values = bool(inspect.isdatadescriptor(original))

    @staticmethod
    def is_needed_for(original: object) -> bool:
        return True


class _Field(_Replacement):
    """`request_context` itself."""

    def __get__(self, carrier: object, owner: type | None = None) -> Any:
        if carrier is not None:
            if (context := _running(carrier)) is not None:
                return context
            if not self.stores_values and FIELD in getattr(carrier, "__dict__", ()):
                return carrier.__dict__[FIELD]
        if self.original is _ABSENT:
            raise AttributeError(FIELD)
        if hasattr(type(self.original), "__get__"):
            return self.original.__get__(carrier, owner)
        return self.original

    def __set__(self, carrier: object, value: object) -> None:
        if self.stores_values:
            self.original.__set__(carrier, value)
        else:
            carrier.__dict__[FIELD] = value

    def __delete__(self, carrier: object) -> None:
        if self.stores_values:
            self.original.__delete__(carrier)
        elif carrier.__dict__.pop(FIELD, _ABSENT) is _ABSENT:
            raise AttributeError(FIELD)


class _Method(_Replacement):
    def __get__(self, carrier: object, owner: type | None = None) -> Callable[..., Any]:
        return self if carrier is None else MethodType(self, carrier)

    def __call__(self, carrier: object, /, *args: Any, **kwargs: Any) -> Any:
        return self.original(carrier, *args, **kwargs)


class _ByStoredValue(_Method):
    """Comparing, hashing and pickling go by the stored value, so that a carrier is the same key in a run."""

    @staticmethod
    def is_needed_for(original: object) -> bool:
        # pydantic's and the built-in types' own methods never read the attribute.
        return inspect.isfunction(original) and not str(original.__module__).startswith("pydantic.")

    def __call__(self, carrier: object, /, *args: Any, **kwargs: Any) -> Any:
        with suspended():
            return self.original(carrier, *args, **kwargs)


class _Lookup(_Method):
    """`[key]` and `get` of the application's own kind of dict."""

    def __call__(self, carrier: object, /, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is str and args[0] == FIELD and (context := _running(carrier)):
            return context
        return self.original(carrier, *args, **kwargs)


_FOR_ALL: dict[str, type[_Replacement]] = dict.fromkeys(_BY_STORED_VALUE, _ByStoredValue)
_FOR_OBJECTS: dict[str, type[_Replacement]] = {FIELD: _Field, **_FOR_ALL}
_FOR_DICTS: dict[str, type[_Replacement]] = {"__getitem__": _Lookup, "get": _Lookup, **_FOR_ALL}


class RunDict(dict[Any, Any]):
    """A run's own dict. It has its own `request_context`, and shares every other key with the caller's."""

    __slots__ = ("shared",)

    shared: dict[Any, Any]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Code that rebuilds a dict as `type(old)(items)` gets a plain one."""
        return dict(*args, **kwargs)

    @staticmethod
    def of(shared: dict[Any, Any]) -> "RunDict":
        own: RunDict = dict.__new__(RunDict)
        own.shared = shared.shared if type(shared) is RunDict else shared
        # C code, such as pydantic's, reads a dict's storage directly.
        dict.update(own, shared)
        return own

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return dict

    def __getitem__(self, key: Any) -> Any:
        if key == FIELD and not _suspended.get():
            return _running(self) or dict.get(self, FIELD)
        return self.shared[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        dict.__setitem__(self, key, value)
        if key != FIELD:
            self.shared[key] = value

    def __delitem__(self, key: Any) -> None:
        dict.pop(self, key, None)
        if key != FIELD:
            del self.shared[key]

    def __contains__(self, key: object) -> bool:
        return key in self.shared or (key == FIELD and not _suspended.get())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys())

    def __reversed__(self) -> Iterator[Any]:
        return iter(list(self)[::-1])

    def __len__(self) -> int:
        return len(self._keys())

    def __eq__(self, other: object) -> bool:
        if type(other) is RunDict:
            other = other.shared
        return self.shared == other or self.copy() == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(self.copy())

    # dict's own versions of these would go past the methods above.
    if not TYPE_CHECKING:
        get, keys, items, values = Mapping.get, Mapping.keys, Mapping.items, Mapping.values
        update, setdefault = MutableMapping.update, MutableMapping.setdefault

    def pop(self, key: Any, *default: Any) -> Any:
        if key == FIELD:
            return self.get(key)
        dict.pop(self, key, None)
        return self.shared.pop(key, *default)

    def popitem(self) -> tuple[Any, Any]:
        for key in reversed(self.shared):
            if key != FIELD:
                return key, self.pop(key)
        raise KeyError("popitem(): dictionary is empty")

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A pickle or a deep copy is one of the caller's dict."""
        return dict, (), None, None, iter(self.shared.copy().items())

    def _keys(self) -> dict[Any, Any]:
        return self.shared if _suspended.get() else {**self.shared, FIELD: None}
