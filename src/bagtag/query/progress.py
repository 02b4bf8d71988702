"""Lets long work say how far it has got. Nothing is shown unless a command asks for it."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

listener: ContextVar[Callable[[str, int, int | None], None] | None] = ContextVar("progress", default=None)
"""Gets what is being done, how many items are done, and how many there are if that is known."""


def report(doing: str, done: int = 0, total: int | None = None) -> None:
    if tell := listener.get():
        tell(doing, done, total)


def tracked(items: Iterable[T], doing: str, total: int | None = None) -> Iterator[T]:
    for done, item in enumerate(items):
        report(doing, done, total)
        yield item
