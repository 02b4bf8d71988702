"""Starting and stopping: the only code that replaces the runtime or its settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from inspect import iscoroutinefunction
from time import monotonic
from typing import TYPE_CHECKING

from bagtag import runtime
from bagtag.export import provider
from bagtag.guard import Guard, warn_once
from bagtag.integrations import activation
from bagtag.propagation.baggage import members_of
from bagtag.registry import INTEGRATIONS
from bagtag.runtime import Runtime
from bagtag.scores import recorder
from bagtag.settings import Environment, Options, SettingError, Settings
from bagtag.tracing import metrics

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from bagtag.context.model import RequestContext


def setup(
    *,
    capture_content: bool | Callable[[RequestContext], bool] | None = None,
    mask: Callable[[str], str] | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    tracer_provider: TracerProvider | None = None,
    langfuse_project: Callable[[str], Mapping[str, str] | None] | None = None,
) -> None:
    """Switch bagtag on. It is safe to call twice, and before or after the frameworks are imported.

    An argument that is left out keeps the value of an earlier call, or else comes from the environment.

    Args:
        capture_content: Whether to record prompts, replies, tool arguments and results. A function
            is given the request's context, once for each outermost run.
        mask: Is given each string of content or error text, and returns what may be recorded of it.
        trusted_hosts: The hosts that outgoing calls may tell who is asking, such as `"*.internal"`.
        tracer_provider: The provider to join, in place of the global one.
        langfuse_project: Is given a tenant, and returns its project's `public_key`, `secret_key` and
            perhaps `base_url`, or `None` for the project of the environment variables.

    Raises:
        ValueError: A setting cannot be used. The message names it, and nothing has changed.

    Example:
        >>> bagtag.setup(trusted_hosts="*.internal")
    """
    options = options_from(
        capture_content=capture_content,
        mask=mask,
        trusted_hosts=trusted_hosts,
        tracer_provider=tracer_provider,
        langfuse_project=langfuse_project,
    )
    with runtime.lock:
        settings = _settings_with(options)
        _start(settings, {name for name in INTEGRATIONS if not settings.is_switched_off(name)})


def flush(timeout: float = 10.0) -> bool:
    """Send the spans that have ended, and the feedback that has been given.

    Args:
        timeout: The most seconds to wait.

    Returns:
        Whether they all arrived. After a loss it stays `False` until a later export succeeds.

    Example:
        >>> delivered = bagtag.flush(timeout=5)
    """
    deadline = monotonic() + timeout
    recorded = recorder.flush(runtime.current, timeout)
    delivered = provider.flush(max(0.0, deadline - monotonic()))
    metrics.flush(runtime.current, max(0.0, deadline - monotonic()))
    return recorded and delivered


def shutdown() -> None:
    """Send what is left, and undo everything that `setup()` or the instrumentors did.

    A program need not call it before it exits.

    Example:
        >>> bagtag.shutdown()
    """
    _replace_runtime(Runtime())


def options_from(
    *,
    capture_content: bool | Callable[[RequestContext], bool] | None = None,
    mask: Callable[[str], str] | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    tracer_provider: TracerProvider | None = None,
    langfuse_project: Callable[[str], Mapping[str, str] | None] | None = None,
) -> Options:
    """The arguments of `setup()`, checked."""
    if not isinstance(capture_content, bool):
        _check_function("capture_content", capture_content, "True, False or a function")
    _check_function("mask", mask, "a function")
    _check_function("langfuse_project", langfuse_project, "a function")
    if trusted_hosts is not None and not isinstance(trusted_hosts, str):
        trusted_hosts = tuple(trusted_hosts)
    return Options(capture_content, mask, trusted_hosts, tracer_provider, langfuse_project)


def _check_function(name: str, value: object, expected: str) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be {expected}, not {type(value).__name__}")
    if iscoroutinefunction(value):
        raise TypeError(f"{name} must not be an async function")


def auto_instrument(names: Iterable[str], options: Options) -> None:
    """Switch rows on for a program that never called bagtag, and so must start whatever is wrong."""
    with Guard("starting"), runtime.lock:
        settings = _settings_with(options)
        wanted = {name for name in names if not settings.is_switched_off(name)}
        try:
            _start(settings, wanted)
        except SettingError as error:
            warn_once("bagtag sends no spans: %s", error)
            # The program's tools may still depend on the context.
            _use(_safe(settings), wanted)


def uninstrument(name: str) -> None:
    """Switch one row off. With the last one, tracing stops."""
    with runtime.lock:
        current = runtime.current
        current.requested.discard(name)
        if current.requested:
            activation.apply()
        else:
            _replace_runtime(Runtime())
            for required in current.required:
                activation.require(required)


@contextmanager
def without_export() -> Iterator[None]:
    """Everything on and no span sent anywhere, for a test. An earlier set-up is back afterwards."""
    earlier = _replace_runtime(Runtime(exports=False))
    options = earlier.settings.options
    try:
        setup(capture_content=options.capture_content, mask=options.mask, trusted_hosts=options.trusted_hosts)
        yield
    finally:
        with runtime.lock:
            _replace_runtime(Runtime())
            if earlier.requested:
                _start(earlier.settings, earlier.requested)
            for required in earlier.required:
                activation.require(required)


def _settings_with(options: Options) -> Settings:
    return Settings(runtime.current.settings.options.updated(options))


def _safe(settings: Settings) -> Settings:
    """`settings`, unless they cannot say what may leave the process: then nothing may."""
    try:
        settings.check_privacy()
    except SettingError:
        off_switches = settings.environment.starting_with("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS")
        return Settings(Options(), Environment(off_switches))
    return settings


def _start(settings: Settings, names: set[str]) -> None:
    """Raises `SettingError` before anything has changed."""
    settings.check_privacy()
    _ = settings.metrics
    provider.connect(runtime.current, settings)
    recorder.start(runtime.current)
    _use(settings, names)
    metrics.start(runtime.current)


def _use(settings: Settings, names: set[str]) -> None:
    current = runtime.current
    current.settings = settings
    current.shared_baggage = members_of if "*" in settings.trust.hosts else None
    current.requested |= names
    activation.apply()


def _replace_runtime(new: Runtime) -> Runtime:
    """Stop the current runtime, and return it. It still says what it had been asked for."""
    with runtime.lock:
        old = runtime.current
        recorder.stop(old)
        provider.disconnect(old)
        metrics.stop(old)
        for integration in reversed(INTEGRATIONS.values()):
            activation.disable(integration)
        runtime.current = new
        return old
