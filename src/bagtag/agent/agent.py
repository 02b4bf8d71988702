"""`Agent`: the same few calls on every framework. The integrations do the tracing, as for native calls."""

from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import partial
from typing import Any, TypeVar, overload

from cachetools import LRUCache

from bagtag.agent.factory import Native
from bagtag.agent.pauses import USED, Pauses, ResumeRequest
from bagtag.agent.results import AgentResult, AsyncStream, Resumers, SyncStream
from bagtag.compat.forks import new_lock
from bagtag.context import carriers
from bagtag.context.merge import merge
from bagtag.context.model import (
    construct_unvalidated,
    is_made_up,
    locals_of,
    new_thread_id,
    origins_of,
    owner_of,
)
from bagtag.context.provenance import thread_is_inferred, without_labels
from bagtag.context.runs import Watch, current_run_scope, sources
from bagtag.context.scope import Snapshot, current, is_inbound
from bagtag.context.streams import bind_to
from bagtag.integrations import activation
from bagtag.integrations.frameworks.adapter import Adapter, Call, Outcome, Paused, ResumeError, Thread

F = TypeVar("F", bound=Callable[..., Any])

MAX_THREADS = 1000


class Agent:
    """Wraps a PydanticAI agent, a LangChain or Deep agent, a compiled graph, or `build(model, tools)`.

    Every call takes its carrier as `deps=` or `context=`. Other keywords go to the native call.

    Args:
        native: The framework's agent, or a function that builds one from a model and a list of tools.
        model: The model to give to that function.

    Example:
        >>> agent = bagtag.Agent(create_agent, model=llm)
        >>> agent.run_sync("Where is order 7?").output
    """

    def __init__(self, native: Any, *, model: Any = None) -> None:
        self._native = Native(native, model)
        self._pauses = Pauses()
        # Apart, so that one-off runs never push out a conversation.
        self._named: LRUCache[object, Thread] = LRUCache(MAX_THREADS)
        self._made_up: LRUCache[object, Thread] = LRUCache(MAX_THREADS)
        self._lock = new_lock()

    @property
    def native(self) -> Any:
        """The framework's own agent."""
        return self._native.adapter.native

    @overload
    def tool(self, function: F, /) -> F: ...
    @overload
    def tool(self, /, **options: Any) -> Callable[[F], F]: ...
    def tool(self, function: Any = None, /, **options: Any) -> Any:
        """Give the agent a tool, written as its framework expects. `options` go to the framework."""

        def register(function: F) -> F:
            self._native.add_tool(function, dict(options))
            return function

        return register if function is None else register(function)

    async def run(self, prompt: Any, **options: Any) -> AgentResult:
        """A string becomes a user message. Anything else is the framework's own input."""
        adapter, call = self._turn(prompt, options)
        with (watch := Watch()):
            return self._result(call, watch, await adapter.arun(call))

    def run_sync(self, prompt: Any, **options: Any) -> AgentResult:
        """`run`, for code that is not async."""
        adapter, call = self._turn(prompt, options)
        with (watch := Watch()):
            return self._result(call, watch, adapter.run(call))

    def stream(self, prompt: Any, **options: Any) -> AsyncStream:
        """Like `run`, but yields the reply's text as it comes. The stream has the `result` at its end."""
        adapter, call = self._turn(prompt, options)

        async def items() -> AsyncGenerator[str | AgentResult]:
            with (watch := Watch()):
                async with aclosing(adapter.astream(call)) as native:
                    async for item in native:
                        yield item if isinstance(item, str) else self._result(call, watch, item)

        return AsyncStream(bind_to(Snapshot(), items()))

    def stream_sync(self, prompt: Any, **options: Any) -> SyncStream:
        """`stream`, for code that is not async."""
        adapter, call = self._turn(prompt, options)

        def items() -> Generator[str | AgentResult]:
            with (watch := Watch()), closing(adapter.stream(call)) as native:
                for item in native:
                    yield item if isinstance(item, str) else self._result(call, watch, item)

        return SyncStream(bind_to(Snapshot(), items()))

    async def resume(self, value: Any = None, **options: Any) -> AgentResult:
        """Answer a pause. `"approve"` and `"reject"` answer every tool approval in it.

        The pause is found by the first key supplied: thread id; user and session; request id; the
        carrier. `ResumeError` says why if there is none, or several, or it is another user's.
        """
        return await self._resume(value, options, None)

    def resume_sync(self, value: Any = None, **options: Any) -> AgentResult:
        """`resume`, for code that is not async."""
        return self._resume_sync(value, options, None)

    async def _resume(self, value: Any, options: dict[str, Any], paused: Paused | None) -> AgentResult:
        adapter, resumer, paused, thread = self._look_for(paused, options)
        stored = await adapter.astored_pause(thread, options) if adapter.keeps_threads else paused
        with self._resuming(adapter, resumer, paused, stored, value, options) as (call, watch):
            return self._result(call, watch, await adapter.arun(call))

    def _resume_sync(self, value: Any, options: dict[str, Any], paused: Paused | None) -> AgentResult:
        adapter, resumer, paused, thread = self._look_for(paused, options)
        stored = adapter.stored_pause(thread, options) if adapter.keeps_threads else paused
        with self._resuming(adapter, resumer, paused, stored, value, options) as (call, watch):
            return self._result(call, watch, adapter.run(call))

    def _who(self, options: dict[str, Any], *, resuming: bool) -> tuple[Adapter, ResumeRequest]:
        """Takes the carrier out of `options`."""
        deps, context = options.pop("deps", None), options.pop("context", None)
        if deps is not None and context is not None and deps is not context:
            raise TypeError("deps= and context= are the same argument; give one of them")
        carrier = context if deps is None else deps
        adapter = self._native.adapter
        activation.require(adapter.integration)
        activation.require("carriers")
        given, enclosing, _, _ = sources(carriers.prepare(carrier, adapter.carrier_type)[1])
        merged = without_labels(merge(given, enclosing))
        if merged.user_id is None and options.get("user_id"):
            merged = merged.model_copy(update={"user_id": options["user_id"]})
        # A thread that a run inferred is that run's own, though it may be handed back to name its pause.
        names_thread = not thread_is_inferred(merged) or (resuming and current_run_scope() is None)
        thread_id = adapter.thread_in(options)
        if thread_id is None and names_thread:
            thread_id = merged.thread_id
        supplied = any(
            source is not None and source.request_id == merged.request_id for source in (given, enclosing)
        )
        request_id = merged.request_id if supplied else None
        return adapter, ResumeRequest(merged, thread_id, request_id, carrier, is_inbound())

    def _turn(self, prompt: Any, options: dict[str, Any]) -> tuple[Adapter, Call]:
        adapter, resumer = self._who(options, resuming=False)
        thread = Thread(resumer.thread_id or new_thread_id())
        if not adapter.keeps_threads:
            thread.owner = owner_of(resumer.context)
            threads = self._made_up if is_made_up(thread.id) else self._named
            with self._lock:
                thread = threads.setdefault((thread.owner, thread.id), thread)
        return adapter, Call(adapter.question(prompt), resumer.carrier, thread, options)

    def _look_for(
        self, paused: Paused | None, options: dict[str, Any]
    ) -> tuple[Adapter, ResumeRequest, Paused | None, Thread]:
        adapter, resumer = self._who(options, resuming=True)
        if paused is not None:
            return adapter, resumer._replace(thread_id=None), paused, paused.thread
        if (paused := self._pauses.find(resumer)) is not None:
            return adapter, resumer, paused, paused.thread
        if resumer.thread_id is None:
            raise _nothing_paused(resumer)
        return adapter, resumer, None, Thread(resumer.thread_id)

    @contextmanager
    def _resuming(
        self,
        adapter: Adapter,
        resumer: ResumeRequest,
        remembered: Paused | None,
        stored: Paused | None,
        value: Any,
        options: dict[str, Any],
    ) -> Iterator[tuple[Call, Watch]]:
        """Everything that can refuse comes before the pause is used up."""
        if stored is None:
            raise _nothing_paused(resumer) if remembered is None else ResumeError(USED)
        paused = remembered or stored
        if stored is not paused and [i.id for i in stored.native] != [i.id for i in paused.native]:
            # Another process has moved the thread on.
            if resumer.thread_id is None:
                raise ResumeError(USED)
            paused = stored
        resumer.check(paused)
        answer = adapter.answer(paused, value)
        self._pauses.take(paused)
        carrier = paused.carrier if resumer.carrier is None else resumer.carrier
        try:
            with (watch := Watch(paused.context or None)):
                yield Call(answer, carrier, paused.thread, paused.options | options), watch
        finally:
            self._pauses.release(paused.thread)

    def _result(self, call: Call, watch: Watch, outcome: Outcome) -> AgentResult:
        run, watch.run = watch.run, None
        ran = current() if run is None else run.context
        # The caller may put this in a carrier on purpose, so it must not pass for a copy taken in the run.
        context = construct_unvalidated(ran.__dict__, origins_of(ran), locals_of(ran))
        trace_id = f"{run.trace_id:032x}" if run is not None and run.trace_id else None
        paused = resumers = None
        if outcome.interrupts:
            paused = Paused(call.thread, context, outcome.pause, call.carrier, call.options)
            resumers = Resumers(
                partial(self._resume, paused=paused), partial(self._resume_sync, paused=paused)
            )
        self._pauses.replace(call.thread, paused)
        return AgentResult(outcome.output, outcome.interrupts, context, trace_id, outcome.raw, resumers)


def _nothing_paused(resumer: ResumeRequest) -> ResumeError:
    return ResumeError(f"Nothing is paused for {resumer.key()[0]}: it never paused, or was already resumed")
