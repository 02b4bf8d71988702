"""Reads the settings, and wires the rest together."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.trace import TracerProvider

from bagtag.context import carriers
from bagtag.env import SettingError
from bagtag.export import provider
from bagtag.guard import Guard, warn_once
from bagtag.integrations import table
from bagtag.propagation import trust
from bagtag.tracing import content

_asked: set[str] = set()
"""The integrations that were switched on by name, as opposed to being brought along."""
_capture_content: bool | None = None
_lock = threading.RLock()


def setup(
    *,
    capture_content: bool | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    tracer_provider: TracerProvider | None = None,
) -> None:
    """Switch bagtag on. Safe to call twice, and before or after the frameworks are imported.

    An argument that is left out keeps the value of an earlier call, or else comes from the
    environment. A bad setting raises a `ValueError` that names it.
    """
    if not isinstance(capture_content, bool | None):
        raise TypeError(f"capture_content must be True or False, not {capture_content!r}")
    switch_on(
        table.INTEGRATIONS.keys() - table.switched_off(), capture_content, trusted_hosts, tracer_provider
    )


def flush(timeout: float = 10.0) -> bool:
    """Send the spans that have ended. Returns within `timeout` seconds: `True` only if they arrived."""
    return provider.flush(timeout)


def shutdown() -> None:
    """Send what is left, and undo everything that `setup()` or the instrumentors did."""
    # Instrumentors remember that they are on, and would refuse to be switched on again.
    if instrumentors := sys.modules.get("bagtag.instrumentors"):
        for cls in instrumentors._Instrumentor.__subclasses__():
            cls()._is_instrumented_by_opentelemetry = False
    switch_off(set(table.INTEGRATIONS))


def follow(name: str) -> None:
    """Carry the context through one framework's runs, whether or not anything is being traced."""
    if name not in table.enabled and name not in table.switched_off():
        table.enable(table.INTEGRATIONS[name])


@contextmanager
def without_export() -> Iterator[None]:
    """Everything on and no span sent anywhere, for a test. An earlier set-up is back afterwards."""
    asked, capture_content, hosts = set(_asked), _capture_content, trust.hosts() or None
    switch_off(asked)
    provider.connect(export=False)
    try:
        setup(capture_content=capture_content, trusted_hosts=hosts)
        yield
    finally:
        shutdown()
        if asked:
            switch_on(asked, capture_content, hosts)


def switch_on(
    names: set[str],
    capture_content: bool | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    tracer_provider: TracerProvider | None = None,
) -> None:
    global _capture_content
    with _lock:
        chosen = _capture_content if capture_content is None else capture_content
        capturing = content.wanted_by_environment() if chosen is None else chosen
        trust.configure(trusted_hosts)
        provider.connect(tracer_provider)
        _capture_content, content.enabled = chosen, capturing
        _asked.update(names)
        _apply()


def switch_on_unasked(names: set[str], **options: Any) -> None:
    """For a program that never called bagtag, and so must start whatever is wrong."""
    with Guard("starting"):
        try:
            switch_on(names, **options)
        except SettingError as error:
            warn_once("bagtag sends no spans: %s", error)
            with _lock:  # Its tools may still depend on the context.
                _asked.update(names)
                _apply()


def switch_off(names: set[str]) -> None:
    global _capture_content
    with _lock:
        _asked.difference_update(names)
        _apply()
        if not _asked:
            carriers.release()
            provider.disconnect()
            trust.reset()
            _capture_content, content.enabled = None, False


def _apply() -> None:
    brought = {name for asked in _asked for name in table.INTEGRATIONS[asked].brings}
    wanted = _asked | (brought - table.switched_off())
    for name, integration in table.INTEGRATIONS.items():
        (table.enable if name in wanted else table.disable)(integration)
