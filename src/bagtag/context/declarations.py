"""Finds out whether a class declares an attribute with bagtag's `RequestContext` type, or with another."""

import ast
import inspect
import sys
import typing
from enum import Enum
from functools import cached_property
from importlib.util import resolve_name
from types import UnionType
from typing import Any

from bagtag.context.model import RequestContext

_MAX_UNKNOWN_NAMES = 16


class Declared(Enum):
    OURS = "ours"
    OTHER = "other"
    UNTYPED = "untyped"


def declared_type(cls: type, name: str) -> Declared:
    """How `cls` declares `name`: as a field, as a property, or as a parameter of `__init__`."""
    for base in cls.__mro__:
        annotation = _annotation(base, name)
        if annotation is not inspect.Parameter.empty:
            # A TypedDict copies its bases' annotations, which remember the module that they came from.
            module = getattr(annotation, "__forward_module__", None) or base.__module__
            return _classify(_evaluate(annotation, module))
    return Declared.UNTYPED


def _annotation(cls: type, name: str) -> object:
    if name in (fields := _annotations(cls)):
        return fields[name]
    attribute = vars(cls).get(name)
    if isinstance(attribute, property):
        return _annotations(attribute.fget).get("return", Any)
    if isinstance(attribute, cached_property):
        return _annotations(attribute.func).get("return", Any)
    constructor = vars(cls).get("__init__")
    if inspect.isfunction(constructor):
        return _annotations(constructor).get(name, inspect.Parameter.empty)
    return inspect.Parameter.empty


def _annotations(owner: Any) -> dict[str, Any]:
    if not callable(owner):
        return {}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.get_annotations(owner, format=Format.FORWARDREF)
    return inspect.get_annotations(owner)


def _classify(hint: object) -> Declared:
    is_union = typing.get_origin(hint) in (typing.Union, UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    if any(isinstance(option, type) and RequestContext in option.__mro__ for option in options):
        return Declared.OURS
    if Any in options or object in options:
        return Declared.UNTYPED
    return Declared.OTHER


class _Unknown:
    """Stands for a name that cannot be resolved."""


def _evaluate(annotation: object, module: str) -> object:
    """The type that `annotation` means in `module`, where it may use names imported only for checking."""
    holder = type("holder", (), {"__annotations__": {"field": annotation}})
    names = dict(getattr(sys.modules.get(module), "__dict__", {}))
    found: dict[str, object] = {}
    for _ in range(_MAX_UNKNOWN_NAMES):
        try:
            hint = typing.get_type_hints(holder, names, found)["field"]
        except NameError as error:
            found[str(error.name)] = _imported_as(str(error.name), module)
        except (AttributeError, TypeError, SyntaxError):
            break
        else:
            return getattr(hint, "__value__", hint)  # That of a `type` statement.
    return _Unknown


def _imported_as(name: str, module_name: str) -> object:
    """What the module's source imports as `name`, if that is loaded. Nothing is imported to find out."""
    try:
        module = sys.modules[module_name]
        statements = list(ast.walk(ast.parse(inspect.getsource(module))))
    except (KeyError, OSError, TypeError, SyntaxError):
        statements = []
    for statement in statements:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            continue
        for alias in statement.names:
            if (alias.asname or alias.name) != name:
                continue
            if isinstance(statement, ast.Import):
                return sys.modules.get(alias.name, _Unknown)
            source = resolve_name("." * statement.level + (statement.module or ""), module.__package__)
            return getattr(sys.modules.get(source), alias.name, _Unknown)
    if name == "bagtag":
        return sys.modules[name]
    return getattr(typing, name, _Unknown)
