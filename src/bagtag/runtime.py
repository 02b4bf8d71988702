"""`Runtime`: all that is switched on in this process.

Every layer reads `runtime.current`. Only `_setup` replaces it, so write `runtime.current` at each
use and never keep it. This module imports the layers above it for their types alone.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from opentelemetry.trace import NoOpTracer, Tracer

from bagtag.compat.forks import in_forked_child, new_lock
from bagtag.settings import Settings

if TYPE_CHECKING:
    from bagtag.compat.patching import Patches
    from bagtag.context.model import RequestContext
    from bagtag.export.provider import Pipeline
    from bagtag.scores.recorder import Recorder
    from bagtag.tracing.metrics import Metrics


class Runtime:
    """A new one has nothing switched on: contexts work, and no span is made."""

    def __init__(self, *, exports: bool = True) -> None:
        self.exports = exports
        """False under the pytest fixture, where nothing may leave the process."""
        self.tracer: Tracer = NoOpTracer()
        self.sampler_reads_attributes = True
        """Whether the tracer's sampler may decide by the attributes that a span is started with."""
        self.pipeline: Pipeline | None = None
        """The tracer provider that bagtag has joined, and the sinks that its spans go to."""
        self.feedback: Recorder | None = None
        self.metrics: Metrics | None = None
        self.shared_baggage: Callable[[RequestContext], dict[str, str]] | None = None
        """Gives the members that go in ordinary baggage, when that is more than the request id."""
        self.requested: set[str] = set()
        """The integrations that `setup()` or an instrumentor asked for."""
        self.required: set[str] = set()
        """The integrations that a middleware or a `bagtag.Agent` needs, with or without `setup()`."""
        self.patches: dict[str, Patches] = {}
        """What each integration that is on has changed. It is empty until its library is imported."""

    @cached_property
    def settings(self) -> Settings:
        """`setup()` assigns these. Until then they come from the environment, at their first use."""
        return Settings()

    def after_fork(self) -> None:
        if self.pipeline is not None:
            self.pipeline.after_fork()
        if self.feedback is not None:
            self.feedback.after_fork()


current = Runtime()

lock = new_lock()
"""Held while something is being switched on or off."""

in_forked_child(lambda: current.after_fork())
