"""Everything else that an application calls, on small and large input."""

import asyncio
import logging
import os
from contextlib import closing
from functools import partial
from itertools import count
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from opentelemetry import trace

import bagtag
from bagtag import names
from benchmarks import contenders, workloads
from benchmarks import propagation as hooks
from benchmarks.processes import apart
from benchmarks.report import table
from benchmarks.rounds import estimate, interleave, minus
from benchmarks.workloads import QUESTION, SCRIPT, Carrier

SMALL = hooks.WHO
LARGE = SMALL | {
    "tags": [f"tag-{n}" for n in range(100)],
    "metadata": {f"key-{n}": f"value number {n}" for n in range(1000)},
}


def _timer(call, calls):
    def timer():
        start = process_time()
        for _ in range(calls):
            call()
        return (process_time() - start) / calls * 1e6

    return timer


def _time(call, seconds, calls=20):
    """CPU microseconds a call."""
    return median(interleave({call: _timer(call, calls)}, seconds)[call].values())


def _context(who, seconds):
    contenders.ours()
    logging.getLogger("bagtag").setLevel(logging.ERROR)  # The large context does not fit in a header.
    tracer = trace.get_tracer("benchmark")

    def build():
        builder = bagtag.RequestContextBuilder().with_user_id(who["user_id"])
        builder = builder.with_session_id(who["session_id"]).with_tags(who["tags"])
        return builder.with_metadata(who["metadata"]).build()

    def request():
        with bagtag.request(**who):
            pass

    def nested():
        with bagtag.request(tags="inner"):
            pass

    def stamped():
        with bagtag.request(built):
            tracer.start_span("work")

    built = build()
    figures = {
        "`RequestContextBuilder`": _time(build, seconds),
        "`with request(**fields)`": _time(request, seconds),
        "`with request(context)`, and starting its first span": _time(stamped, seconds),
    }
    with bagtag.request(built):
        headers, store = bagtag.inject(), bagtag.current().store
        for key, value in who["metadata"].items():
            store.set(key, value)
        inside = {
            "`with request(tags=...)` within another": nested,
            "`current()`": bagtag.current,
            "`bind(function)()`": lambda: bagtag.bind(bagtag.current)(),
            "`inject()`, after the first": bagtag.inject,
            "`extract(headers)`": lambda: bagtag.extract(headers),
            "`current().store.set(key, the_fields)`": lambda: bagtag.current().store.set("basket", who),
            "`current().store.get(key)`": lambda: bagtag.current().store.get("basket"),
            "`current().store.get(key, dict)`": lambda: bagtag.current().store.get("basket", dict),
        }
        return figures | {title: _time(call, seconds) for title, call in inside.items()}


def _agents(threads, seconds):
    """`threads` earlier conversations are held, or paused, while the calls are timed."""
    contenders.ours()
    figures, ids = {}, count()
    graph = workloads.langchain_agent(*SCRIPT, checkpointer=InMemorySaver())
    pydantic = workloads.pydantic_agent(*SCRIPT)

    def on_graph():
        config = {"configurable": {"thread_id": str(next(ids))}}
        return graph.ainvoke({"messages": [("user", QUESTION)]}, config, context=Carrier())

    # Not `asyncio.Runner.run`, which in Python 3.11 spends time on the result's repr.
    with closing(asyncio.new_event_loop()) as loop:
        for title, agent, native in (
            ("LangChain", bagtag.Agent(graph), on_graph),
            ("PydanticAI", bagtag.Agent(pydantic), lambda: pydantic.run(QUESTION, deps=Carrier())),
        ):
            runs = {"agent": lambda agent=agent: agent.run(QUESTION, context=Carrier()), "native": native}
            for _ in range(threads):
                loop.run_until_complete(runs["agent"]())
            timers = {
                name: _timer(lambda run=run: loop.run_until_complete(run()), 1) for name, run in runs.items()
            }
            times = interleave(timers, seconds * 10)
            added = estimate(minus(times["agent"], times["native"]))
            figures[f"`Agent.run`, added to {title}'s own call"] = added.value

    builder = StateGraph(workloads.State).add_node("ask", lambda state: {"count": interrupt("How many?")})
    asking = bagtag.Agent(builder.add_edge(START, "ask").compile())

    def pause():
        with bagtag.request(user_id=contenders.USER, session_id=next(ids)) as context:
            asking.run_sync({"count": 0})
        return context

    def resume():
        with bagtag.request(user_id=contenders.USER, session_id=pause().session_id):
            return _timer(lambda: asking.resume_sync(1), 1)()

    for _ in range(threads):
        pause()
    title = "`Agent.resume` by user and session, the graph's own work included"
    return figures | {title: median(interleave({title: resume}, seconds * 3)[title].values())}


def _destination(contender, seconds):
    """Microseconds a span, from its start to its delivery in a full batch, without and with 10 kB of text."""
    tracing, batch = contender(), 512
    tracer = trace.get_tracer(names.SCOPE)
    chat = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m-1", "gen_ai.usage.input_tokens": 9}

    def send(attributes):
        for number in range(batch // 4):
            with tracing.scope(f"req-{number}"), tracer.start_as_current_span("run", attributes=chat):
                for _ in range(3):
                    tracer.start_span("chat m-1", attributes=attributes).end()
        if not tracing.flush():
            raise RuntimeError("the spans were not exported")

    sizes = (chat, chat | {"gen_ai.input.messages": "Some words" * 1000})
    return [_time(partial(send, attributes), seconds, calls=1) / batch for attributes in sizes]


def _destinations(seconds):
    with TemporaryDirectory() as folder:
        local = {"BAGTAG_DB": os.path.join(folder, "spans.db")}
        ways = {
            "The SDK's batch processor and OTLP exporter": contenders.ours_on_the_applications_exporter,
            "OTLP over HTTP": contenders.ours,
            "Langfuse": partial(contenders.ours, variables=contenders.langfuse_variables()),
            "Langfuse, each request for another of 500 projects": partial(contenders.ours_by_tenant, 500),
            "The local store": partial(contenders.ours, variables=local),
        }
        return {title: apart(_destination, contender, seconds) for title, contender in ways.items()}


def _hooks():
    measures = {
        "ASGI middleware": hooks.asgi_request,
        "WSGI middleware": hooks.wsgi_request,
        "`httpx`": hooks.httpx_call,
        "`httpx2`": partial(hooks.httpx_call, name="httpx2"),
        "`requests`": hooks.requests_call,
        "`aiohttp`": hooks.aiohttp_call,
    }
    return {title: [measure(False), measure(True)] for title, measure in measures.items()}


def _small_and_large(measure, sizes, seconds):
    small, large = (apart(measure, size, seconds) for size in sizes)
    return {title: [small[title], large[title]] for title in small}


def calls(seconds):
    each = seconds / 100
    tables = {
        ("Context, µs a call", "2 tags, 3 keys", "100 tags, 1,000 keys"): _small_and_large(
            _context, (SMALL, LARGE), each
        ),
        ("Agent, µs a call", "1 earlier thread", "900 earlier threads"): _small_and_large(
            _agents, (1, 900), each
        ),
        ("Added to a request or call, µs", "Untrusted", "Trusted"): apart(_hooks),
        ("Making and sending a span, µs", "No content", "10 kB of content"): _destinations(each * 4),
    }
    return "\n\n".join(
        table(list(head), [[title, *(f"{time:,.1f}" for time in times)] for title, times in figures.items()])
        for head, figures in tables.items()
    )
