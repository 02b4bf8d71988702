"""Reading settings from environment variables."""

import os
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

FLAGS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)


class SettingError(ValueError):
    """A setting cannot be used. The message names it and says what to write instead."""


def text(name: str) -> str | None:
    """The variable without surrounding spaces, or `None` if it is unset or blank."""
    return os.environ.get(name, "").strip() or None


def choice(name: str, options: Mapping[str, T], default: T) -> T:
    """The option that the variable names, in any case. The keys of `options` are lower case."""
    value = text(name)
    if value is None:
        return default
    try:
        return options[value.lower()]
    except KeyError:
        raise SettingError(f"{name} is {value!r}; set it to one of: {', '.join(options)}") from None


def flag(name: str, default: bool = False) -> bool:
    return choice(name, FLAGS, default)
