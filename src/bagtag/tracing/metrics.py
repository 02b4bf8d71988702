"""The GenAI duration and token metrics, which are recorded for every run, sampled or not."""

from __future__ import annotations

import atexit
from collections.abc import Mapping
from contextvars import Context
from importlib import import_module
from importlib.metadata import version
from threading import Thread
from time import perf_counter
from typing import TYPE_CHECKING

from opentelemetry.metrics import MeterProvider, get_meter_provider
from opentelemetry.util.types import AttributeValue

from bagtag import names, runtime
from bagtag.compat.forks import new_lock
from bagtag.compat.otel_provider import meter_provider_is_unset
from bagtag.guard import Guard
from bagtag.runtime import Runtime
from bagtag.settings.metrics import MetricsSettings

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics import MeterProvider as SdkMeterProvider

    from bagtag.tracing.operations import Operation

_guard = Guard("recording metrics")

_STOP_MILLISECONDS = 2000
_SHORT = [0.01 * 2**power for power in range(14)]
_HISTOGRAMS = {
    names.MODEL_DURATION_METRIC: ("s", "How long a request to a model took.", _SHORT),
    names.FIRST_CHUNK_METRIC: ("s", "How long a model took to begin its streamed reply.", _SHORT),
    names.TOOL_DURATION_METRIC: ("s", "How long a tool call took.", _SHORT),
    names.TOKEN_METRIC: ("{token}", "The tokens that a request used.", [4**power for power in range(14)]),
    names.AGENT_DURATION_METRIC: ("s", "How long an agent ran.", [0.1 * 2**power for power in range(13)]),
    names.WORKFLOW_DURATION_METRIC: (
        "s",
        "How long a workflow ran.",
        [1, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200],
    ),
}


class Instruments:
    """The histograms of one meter provider."""

    def __init__(self, provider: MeterProvider, *, is_global: bool) -> None:
        self._is_global = is_global
        meter = provider.get_meter(names.SCOPE, version("bagtag"))
        self._histograms = {
            name: meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=buckets)
            for name, (unit, description, buckets) in _HISTOGRAMS.items()
        }

    def record(
        self, operation: Operation, name: str, value: float, labels: Mapping[str, AttributeValue]
    ) -> None:
        # A library's own metrics go to the global provider, and must not be counted twice there.
        if not (self._is_global and name in operation.own_metrics):
            self._histograms[name].record(value, labels)

    def record_duration(
        self,
        operation: Operation,
        name: str,
        labels: Mapping[str, AttributeValue],
        started: float,
        error_type: str | None,
    ) -> None:
        if error_type is not None:
            labels = {**labels, names.ERROR_TYPE: error_type}
        self.record(operation, name, perf_counter() - started, labels)


class Metrics:
    """Chooses the provider: the application's, which it may set at any time, or else bagtag's own."""

    def __init__(self, owner: Runtime, settings: MetricsSettings) -> None:
        self.settings = settings
        self._runtime = owner
        self._own_provider: SdkMeterProvider | None = None
        self._seen: MeterProvider | None = None
        self._saw_none = False
        self._instruments: Instruments | None = None
        self._lock = new_lock()

    def instruments(self) -> Instruments | None:
        # With no provider, the public function searches the environment again at each call.
        if self._saw_none and meter_provider_is_unset():
            return self._instruments
        provider = get_meter_provider()
        if provider is not self._seen:
            with self._lock:
                if provider is not self._seen:
                    with _guard:
                        # In an empty context, so that an exporter's thread belongs to no request.
                        self._instruments = Context().run(self._choose, provider)
                    self._seen, self._saw_none = provider, not is_real(provider)
        return self._instruments

    def flush(self, timeout: float) -> None:
        if self._own_provider is not None:
            # The SDK's exporters keep to their own timeout, and not to the one that they are given.
            with _guard:
                flushing = Thread(target=Context().run, args=(self._flush_quietly,), daemon=True)
                flushing.start()
                flushing.join(timeout)

    def stop(self) -> None:
        provider, self._own_provider = self._own_provider, None
        if provider is not None:
            atexit.unregister(self.stop)
            with _guard:
                provider.shutdown(_STOP_MILLISECONDS)

    def _choose(self, provider: MeterProvider) -> Instruments | None:
        """bagtag's own is made at the first run, by when an application has usually set its provider."""
        if is_real(provider):
            return Instruments(provider, is_global=True)
        if self._own_provider is None and self.settings.describe() and self._runtime.exports:
            pipeline = self._runtime.pipeline
            resource = getattr(pipeline and pipeline.provider, "resource", None)
            # The SDK's metrics are loaded only by a process that sends them.
            self._own_provider = import_module("bagtag.tracing.meter_provider").make(self.settings, resource)
            atexit.register(self.stop)
        if self._own_provider is None:
            return None
        return Instruments(self._own_provider, is_global=False)

    def _flush_quietly(self) -> None:
        with _guard:
            if self._own_provider is not None:
                self._own_provider.force_flush()


def is_real(provider: MeterProvider) -> bool:
    """The API's own providers record nothing, and stand in until the application sets one."""
    return not type(provider).__module__.startswith("opentelemetry.metrics")


def instruments() -> Instruments | None:
    """`None` while metrics are off."""
    metrics = runtime.current.metrics
    return None if metrics is None else metrics.instruments()


def start(runtime: Runtime) -> None:
    """Set `runtime.metrics` from its settings. Called at each `setup()`."""
    settings = runtime.settings.metrics
    if runtime.metrics is None or runtime.metrics.settings != settings:
        stop(runtime)
        runtime.metrics = Metrics(runtime, settings)


def flush(runtime: Runtime, timeout: float) -> None:
    """Send what has been measured, if the meter provider is bagtag's."""
    if runtime.metrics is not None:
        runtime.metrics.flush(timeout)


def stop(runtime: Runtime) -> None:
    """Undo `start`."""
    metrics, runtime.metrics = runtime.metrics, None
    if metrics is not None:
        metrics.stop()
