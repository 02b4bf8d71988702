"""The arguments of `setup()`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from bagtag.context.model import RequestContext


@dataclass(frozen=True)
class Options:
    """What the application has chosen in code. `None` leaves a choice to the environment."""

    capture_content: bool | Callable[[RequestContext], bool] | None = None
    mask: Callable[[str], str] | None = None
    trusted_hosts: str | tuple[str, ...] | None = None
    tracer_provider: TracerProvider | None = None
    langfuse_project: Callable[[str], Mapping[str, str] | None] | None = None

    def updated(self, newer: Options) -> Self:
        """These options, with each one that `newer` sets replaced."""
        chosen = {name: value for name, value in vars(newer).items() if value is not None}
        return replace(self, **chosen)
