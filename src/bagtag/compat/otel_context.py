"""OpenTelemetry's context: the variable that holds it, two of its keys, and changing one in place.

`attach()` and `set_value()` would do for most of this, but they copy the context at each step, and
`detach()` logs an error when a generator is closed from another task.
"""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar, Token
from typing import Any, cast

from opentelemetry import baggage, trace
from opentelemetry import context as otel
from opentelemetry.context import Context
from opentelemetry.context.contextvars_context import ContextVarsRuntimeContext

from bagtag.compat.checks import check


def _variable_behind_attach() -> ContextVar[Context]:
    token = otel.attach(otel.get_current())
    otel.detach(token)
    return token.var


def _variable_holds_the_context() -> bool:
    return _variable_behind_attach().get() is otel.get_current()


class _ThroughAttach:
    """The three methods of a context variable, on OpenTelemetry's public functions."""

    def get(self) -> Context:
        return otel.get_current()

    def set(self, context: Context) -> Token[Context]:
        return otel.attach(context)

    def reset(self, token: Token[Context]) -> None:
        otel.detach(token)


if check(
    "the context variable behind opentelemetry.context.attach",
    _variable_holds_the_context,
    fallback="Contexts are switched with attach() and detach(), which is slower.",
):
    OTEL = _variable_behind_attach()
else:
    OTEL = cast("ContextVar[Context]", _ThroughAttach())

# The keys are private, but the public functions that write them give them away.
(BAGGAGE_KEY,) = baggage.clear(Context())
(SPAN_KEY,) = trace.set_span_in_context(trace.INVALID_SPAN, Context())


def with_values(context: Context, values: Mapping[str, object]) -> Context:
    """A copy of `context` with `values` set."""
    return Context({**context, **values})


# A `Context` refuses changes, but this is for one that bagtag made, and reaches everyone who holds it.
put: Callable[[Context, str, object], None] = dict.__setitem__


def remove(context: Context, key: str) -> None:
    """The opposite of `put`."""
    dict.pop(context, key, None)


def overwrite(context: Context, values: Context) -> None:
    """Make a context that bagtag made equal to `values`, for everyone who already holds it."""
    copy = {**values}
    dict.clear(context)
    dict.update(context, copy)


class SwitchingContext(Context):
    """Reads as whichever context `choose` returns at that moment."""

    def __init__(self, choose: Callable[[], Context]) -> None:
        super().__init__(choose())
        self.choose = choose

    def get(self, key: str, default: Any = None) -> Any:
        return self.choose().get(key, default)

    def copy(self) -> dict[str, object]:
        return self.choose().copy()

    def keys(self) -> Any:
        return self.choose().keys()

    def items(self) -> Any:
        return self.choose().items()

    def __getitem__(self, key: str) -> object:
        return self.choose().get(key)

    def __contains__(self, key: object) -> bool:
        return key in self.choose()

    def __iter__(self) -> Iterator[str]:
        return iter(self.choose())

    def __len__(self) -> int:
        return len(self.choose())


def fixed(context: Context) -> Context:
    """`context` as it reads now, in a form that reads the same later."""
    if type(context) is SwitchingContext:
        return context.choose()
    return context


def _get_current_fixed(runtime: Any) -> Context:
    context: Context = runtime._current_context.get()
    return context.choose() if type(context) is SwitchingContext else context


def never_switching(get_current: Callable[[Any], Context]) -> Callable[[Any], Context]:
    """A replacement for the runtime context's `get_current`, whose result reads the same later."""
    if _CAN_READ_THE_VARIABLE:
        return _get_current_fixed
    return lambda runtime: fixed(get_current(runtime))


_CAN_READ_THE_VARIABLE = check(
    "ContextVarsRuntimeContext._current_context",
    lambda: _get_current_fixed(ContextVarsRuntimeContext()) == {},
    fallback="Each read of the current OpenTelemetry context takes two more calls.",
)
