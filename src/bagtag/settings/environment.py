"""A frozen copy of the environment variables, and the ways to read one."""

import os
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

FLAGS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)


class SettingError(ValueError):
    """A setting cannot be used. The message names it and says what to write instead."""


class Environment:
    """The variables as they were when this object was made. Tests may pass their own."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self._variables = dict(os.environ if variables is None else variables)

    def text(self, name: str) -> str | None:
        """The value without surrounding spaces or quotes, or `None` if it is unset or blank.

        `docker run --env-file` leaves the quotes that a shell would remove.
        """
        value = self._variables.get(name, "").strip()
        if len(value) >= 2 and value[0] == value[-1] and value[0] in "\"'":
            value = value[1:-1].strip()
        return value or None

    def choice(self, name: str, options: Mapping[str, T], default: T) -> T:
        """The option that the variable names, in any case. The keys of `options` are lower case."""
        value = self.text(name)
        if value is None:
            return default
        if value.lower() not in options:
            raise SettingError(f"{name} is {value!r}; set it to one of: {', '.join(options)}")
        return options[value.lower()]

    def flag(self, name: str, default: bool = False) -> bool:
        return self.choice(name, FLAGS, default)

    def words(self, name: str) -> list[str]:
        """The items of a list that is separated by commas or spaces, in lower case."""
        return (self.text(name) or "").lower().replace(",", " ").split()

    def starting_with(self, *prefixes: str) -> dict[str, str]:
        """The variables whose names start with one of `prefixes`, as they were written."""
        return {name: value for name, value in self._variables.items() if name.startswith(prefixes)}
