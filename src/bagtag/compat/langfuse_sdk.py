"""Every use of the Langfuse SDK's private names. bagtag never imports the SDK for the application.

The SDK has no public list of its clients, and a client's span processor does not say what it was given.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from bagtag.guard import warn_once

_CLIENTS_MODULE = "langfuse._client.resource_manager"


@dataclass(frozen=True)
class Client:
    """What a `Langfuse()` was made with. The defaults are the safe guesses, for when that cannot be read."""

    secret_key: str | None = field(default=None, repr=False)
    base_url: str | None = field(default=None, repr=False)
    environment: str | None = None
    release: str | None = None
    own_filter: Callable[[ReadableSpan], bool] | None = None
    """The `should_export_span` that the application gave it."""
    masks_spans: bool = True
    """Whether it was given a `mask_otel_spans`, which finds content by the names of its attributes."""


def is_client_processor(processor: object) -> bool:
    """Whether this is the span processor that a client puts on its tracer provider."""
    from_sdk = any(kind.__module__.startswith("langfuse.") for kind in type(processor).__mro__)
    return from_sdk and hasattr(processor, "on_end")


def public_key_of(processor: object) -> str:
    """If the key cannot be read, each processor passes for one of another project."""
    return str(getattr(processor, "public_key", id(processor)))


def client_of(public_key: str) -> Client | None:
    """The client with this key, or `None` while it is still starting."""
    found = _clients().get(public_key)
    if found is None:
        return None
    try:
        return Client(
            secret_key=found.secret_key,
            base_url=found.base_url,
            environment=found.environment,
            release=found.release,
            own_filter=None if _is_from_sdk(found.should_export_span) else found.should_export_span,
            masks_spans=found.mask_otel_spans is not None,
        )
    except AttributeError:
        warn_once("bagtag cannot read the settings of a client of this Langfuse SDK; upgrade bagtag")
        return Client()


def _is_from_sdk(function: object) -> bool:
    """The SDK's own filters, such as `is_default_export_span`, know nothing of tenants."""
    return (getattr(function, "__module__", None) or "").startswith("langfuse.")


def forget_span(processor: object, span: ReadableSpan) -> None:
    """Let a client's processor drop its note about a span that its `on_end` will not be given."""
    forget = getattr(processor, "_cleanup_app_root_state", None)
    if forget is not None:
        forget(span)


def client_masks() -> tuple[Callable[[str], str], ...]:
    """The `mask` of each client, as a function from text to text. They may raise, and so may this."""
    if _CLIENTS_MODULE not in sys.modules:
        return ()
    # Clients for many tenants usually share one function, which should run once.
    masks = {id(client.mask): client.mask for client in list(_clients().values()) if client.mask is not None}
    return tuple(partial(_masked, mask) for mask in masks.values())


def _masked(mask: Callable[..., object], text: str) -> str:
    masked = mask(data=text)
    if not isinstance(masked, str):
        raise TypeError(f"a Langfuse client's mask returned {type(masked).__name__} for a string")
    return masked


def _clients() -> Mapping[str, Any]:
    manager = getattr(sys.modules.get(_CLIENTS_MODULE), "LangfuseResourceManager", None)
    if manager is None:
        return {}
    clients: Mapping[str, Any] | None = getattr(manager, "_instances", None)
    if clients is None:
        warn_once("bagtag cannot find the clients of this Langfuse SDK, or their masks; upgrade bagtag")
    return clients or {}
