"""The GenAI duration and token metrics."""

from bagtag.runtime import Runtime


class Metrics:
    """The instruments."""


def start(runtime: Runtime) -> None:
    """Set `runtime.metrics` from its settings. Called at each `setup()`."""


def flush(runtime: Runtime, timeout: float) -> None:
    """Send what has been measured, if the meter provider is bagtag's."""


def stop(runtime: Runtime) -> None:
    """Undo `start`."""
