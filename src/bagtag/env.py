"""Reads the live environment, for the modules that do not take `Settings` yet."""

from collections.abc import Mapping
from typing import TypeVar

from bagtag.settings import Environment
from bagtag.settings import SettingError as SettingError

T = TypeVar("T")


def text(name: str) -> str | None:
    return Environment().text(name)


def choice(name: str, options: Mapping[str, T], default: T) -> T:
    return Environment().choice(name, options, default)


def flag(name: str, default: bool = False) -> bool:
    return Environment().flag(name, default)
