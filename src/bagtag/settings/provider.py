"""The variables for a tracer provider that bagtag makes.

The SDK would read them itself, but it keeps the quotes of an env file, and takes an empty limit for none.
"""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple, Self
from urllib.parse import unquote

from bagtag.guard import warn_once
from bagtag.settings.environment import Environment, SettingError

_DEFAULT_COUNT = 128
_NO_LIMIT = -1  # The SDK's `SpanLimits.UNSET`.


class ProviderSettings(NamedTuple):
    sampler: str | None
    sampler_argument: str | None
    limits: Mapping[str, int]
    """The arguments of the SDK's `SpanLimits`."""
    resource: Mapping[str, str]

    @classmethod
    def read(cls, environment: Environment) -> Self:
        sampler = environment.text("OTEL_TRACES_SAMPLER")
        return cls(
            sampler=sampler and sampler.lower(),
            sampler_argument=environment.text("OTEL_TRACES_SAMPLER_ARG"),
            limits=_limits(environment),
            resource=_resource(environment),
        )

    @property
    def sampling_ratio(self) -> float:
        try:
            ratio = float(self.sampler_argument or 1)
        except ValueError:
            ratio = math.nan
        if 0 <= ratio <= 1:
            return ratio
        warn_once("OTEL_TRACES_SAMPLER_ARG is not a number from 0 to 1, so every trace is sampled")
        return 1.0


def _limits(environment: Environment) -> dict[str, int]:
    def limit(name: str, default: int) -> int:
        return whole_number(environment, f"OTEL_{name}_LIMIT", default)

    count = limit("ATTRIBUTE_COUNT", _DEFAULT_COUNT)
    length = limit("ATTRIBUTE_VALUE_LENGTH", _NO_LIMIT)
    return {
        "max_attributes": count,
        "max_events": limit("SPAN_EVENT_COUNT", _DEFAULT_COUNT),
        "max_links": limit("SPAN_LINK_COUNT", _DEFAULT_COUNT),
        "max_span_attributes": limit("SPAN_ATTRIBUTE_COUNT", count),
        "max_event_attributes": limit("EVENT_ATTRIBUTE_COUNT", count),
        "max_link_attributes": limit("LINK_ATTRIBUTE_COUNT", count),
        "max_attribute_length": length,
        "max_span_attribute_length": limit("SPAN_ATTRIBUTE_VALUE_LENGTH", length),
    }


def _resource(environment: Environment) -> dict[str, str]:
    attributes = {}
    for entry in (environment.text("OTEL_RESOURCE_ATTRIBUTES") or "").split(","):
        name, equals, value = entry.partition("=")
        if equals and name.strip():
            attributes[name.strip()] = unquote(value.strip())
    if service := environment.text("OTEL_SERVICE_NAME"):
        attributes["service.name"] = service
    return attributes


def whole_number(environment: Environment, name: str, default: int, *, least: int = 0) -> int:
    value = environment.text(name)
    if value is None:
        return default
    if not re.fullmatch(r"\+?[0-9]{1,19}", value) or int(value) < least:
        raise SettingError(f"{name} is {value!r}; set it to a whole number, {least} or more")
    return int(value)
