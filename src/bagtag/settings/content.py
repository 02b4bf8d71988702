"""Whether prompts and replies are recorded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from bagtag.settings.environment import FLAGS, Environment
from bagtag.settings.options import Options

if TYPE_CHECKING:
    from bagtag.context.model import RequestContext

VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

_MODES = {"no_content": False, "span_only": True, "event_only": False, "span_and_event": True} | FLAGS


@dataclass(frozen=True)
class ContentSettings:
    capture: bool | Callable[[RequestContext], bool]
    mask: Callable[[str], str] | None

    @classmethod
    def read(cls, environment: Environment, options: Options) -> Self:
        capture = options.capture_content
        if capture is None:
            capture = environment.choice(VARIABLE, _MODES, False)
        return cls(capture, options.mask)
