"""Enters a scope for a `with` block of the application's, which may lie in a generator."""

from types import FrameType, TracebackType

from opentelemetry.context import Context

from bagtag.compat import cpython
from bagtag.compat.otel_context import OTEL, SwitchingContext, fixed
from bagtag.context.scope import (
    SCOPE,
    STREAMS_MODULE,
    Scope,
    generator_scopes,
    running_generator,
    switch,
    unrevoked,
)

_ENTERING = ("__enter__", "__aenter__", "enter_context", "enter_async_context")

# These run a generator up to its `yield` in order to set something up for other code.
_FIXTURE_RUNNERS = (
    *("_pytest.", "pluggy.", "pytest_", "anyio.pytest_plugin", "behave.fixture"),
    *("litestar.di", "litestar._kwargs.", "dishka.", "fast_depends.", "taskiq_dependencies."),
)
_FIXTURE_METHODS_OF_ANYIO = ("_run_tests_and_fixtures", "run_asyncgen_fixture")


def enter_block(scope: Scope) -> Scope:
    """Enter `scope` from an `__enter__` or `__aenter__` method. Returns the scope to exit."""
    frame = _generator_around(cpython.calling_frame(2))
    if frame is not None:
        scope = GeneratorScope(scope, frame)
    scope.__enter__()
    return scope


class GeneratorScope(Scope):
    """Stands for a scope that a generator holds open across a `yield`.

    A generator has no context variables of its own, so its reader is left holding whatever it sets.
    This is what it sets: it means `inner` while the generator is at work, and else what surrounds it.
    """

    inner: Scope

    def __init__(self, inner: Scope, frame: FrameType) -> None:
        super().__init__(None, Context())
        self.inner = inner
        self._frame: FrameType | None = frame
        self._shadowed = generator_scopes.get(frame)
        # The outermost frame tells the first reader's task or thread from those that the generator starts.
        self._reader = id(cpython.innermost((), STREAMS_MODULE))

    def __enter__(self) -> None:
        running = running_generator()
        outer = unrevoked(SCOPE.get())
        while type(outer) is GeneratorScope and outer is not running:
            outer = unrevoked(outer.outer)
        self.outer = outer
        self._outer_otel = fixed(OTEL.get())
        if self._frame is not None:
            generator_scopes[self._frame] = self
        self.otel = SwitchingContext(self._choose_otel)
        switch(self, self.otel)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        frame, self._frame = self._frame, None
        if frame is not None:
            generator_scopes.pop(frame, None)
            if self._shadowed is not None and not self._shadowed.ended:
                generator_scopes[frame] = self._shadowed
        if OTEL.get() is self.otel:
            OTEL.set(self._choose_otel())
        self.otel = Context()
        self.inner.close()
        self.revoke()

    def is_at_work_for(self, frame: FrameType) -> bool:
        return self._frame is not None and id(frame) != self._reader and cpython.is_working(self._frame)

    def _choose_otel(self) -> Context:
        if self._frame is not None:
            frame = cpython.innermost((self._frame,), STREAMS_MODULE)
            if frame is self._frame or self.is_at_work_for(frame):
                return self.inner.otel
        return self._outer_otel or Context()


def _generator_around(frame: FrameType | None) -> FrameType | None:
    """The generator whose body holds the `with` statement, looking through context managers."""
    while frame is not None:
        caller = frame.f_back
        if frame.f_code.co_name in _ENTERING:
            frame = caller
        elif caller is None or not cpython.is_generator(frame) or _lends(caller):
            return None
        elif caller.f_code.co_name in _ENTERING or cpython.is_in_yield_from(caller):
            frame = caller
        else:
            return frame
    return None


def _lends(reader: FrameType) -> bool:
    """Whether `reader` wants what the generator sets: it runs a fixture, or isolates the generator itself."""
    module = str(reader.f_globals.get("__name__"))
    if module.startswith("anyio._backends."):
        return reader.f_code.co_name in _FIXTURE_METHODS_OF_ANYIO
    return module == STREAMS_MODULE or module.startswith(_FIXTURE_RUNNERS)
