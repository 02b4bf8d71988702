"""The figures that need no peer: streamed chunks, growth with size, and start-up."""

import asyncio
import compileall
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory
from time import process_time

import bagtag
from benchmarks import contenders, workloads
from benchmarks.processes import Process, apart
from benchmarks.report import table
from benchmarks.rounds import estimate, interleave, minus
from benchmarks.workloads import Workload


def _added(contender, sizes, seconds):
    """For each workload, the milliseconds that `contender` adds before export, and its spans per run."""
    timers, spans = {}, []
    with ExitStack() as stack:
        for workload in sizes:
            for each in (contenders.untraced, contender):
                process = stack.enter_context(Process(each, workload))
                process.warm_up()
                timers[workload, each] = process.round
            spans.append(process.spans_per_run)
        times = interleave(timers, seconds)
    return [minus(times[each, contender], times[each, contenders.untraced]) for each in sizes], spans


def _generator_chunk(is_async, seconds, chunks=2000):
    contenders.ours()

    def plain():
        yield from range(chunks)

    async def awaited():
        for chunk in range(chunks):
            yield chunk

    async def read(stream):
        start = process_time()
        if is_async:
            async for _ in stream():
                pass
        else:
            for _ in stream():
                pass
        return (process_time() - start) / chunks * 1e6

    bare = awaited if is_async else plain
    streams = {"bare": bare, "decorated": bagtag.request(user_id=contenders.USER)(bare)}
    with asyncio.Runner() as loop:
        timers = {name: lambda stream=stream: loop.run(read(stream)) for name, stream in streams.items()}
        times = interleave(timers, seconds)
    return estimate(minus(times["decorated"], times["bare"]))


def chunks(seconds):
    few, many, figures = 10, 510, {}
    for title, build in (
        ("LangChain model", workloads.model_stream),
        ("LangGraph, `messages` mode", workloads.graph_stream),
        ("PydanticAI", workloads.pydantic_stream),
    ):
        times, _ = _added(
            contenders.ours, [Workload(title, build, n, runs=1, copies=7) for n in (few, many)], seconds / 2
        )
        figures[title] = estimate(*times, of=lambda short, long: (long - short) / (many - few) * 1e3)
    figures["Decorated generator"] = apart(_generator_chunk, False, seconds / 50)
    figures["Decorated async generator"] = apart(_generator_chunk, True, seconds / 50)
    rows = [[title, f"{added:.2f}"] for title, added in figures.items()]
    return table(["Streamed chunk", "Added µs"], rows)


def _growth(what, size, workload_of, seconds):
    sizes = [size, size * 10]
    times, spans = _added(contenders.ours, [workload_of(n) for n in sizes], seconds)
    unit, counts = ("chunk", sizes) if what == "tokens" else ("span", spans)
    small, large = (
        {number: time / count * 1e3 for number, time in each.items()}
        for each, count in zip(times, counts, strict=True)
    )
    title = f"{size:,} and {size * 10:,} {what}"
    return [title, unit, f"{estimate(small):.1f}", f"{estimate(large):.1f}"]


def growth(seconds):
    rows = [
        _growth(what, size, workload_of, seconds * 0.6)
        for what, size, workload_of in (
            ("nodes", 10, lambda n: Workload("", workloads.graph, n, runs=100 // n)),
            ("tokens", 500, lambda n: Workload("", workloads.graph_stream, n, runs=1)),
            ("messages", 100, lambda n: Workload("", workloads.agent, n, runs=2)),
            (
                "concurrent runs",
                100,
                lambda n: Workload("", workloads.async_agent, runs=n, together=True, copies=1),
            ),
        )
    ]
    return table(["Size", "Per", "Small, added µs", "Large, added µs"], rows)


_STARTING = """
import time, pydantic, opentelemetry.sdk.trace.export
class Model(pydantic.BaseModel):
    field: int
{loaded}
start = time.process_time()
import bagtag
bagtag.setup()
print((time.process_time() - start) * 1e3)
"""


def _start(variables, loaded=""):
    command = [sys.executable, "-c", _STARTING.format(loaded=loaded)]
    return float(subprocess.check_output(command, env=os.environ | variables))


def start_up(seconds):
    compileall.compile_dir(bagtag.__path__[0], quiet=1)  # As pip does, though not for an editable install.
    with TemporaryDirectory() as folder:
        local = {"BAGTAG_DB": os.path.join(folder, "spans.db")}
        timers = {
            "To the local store": partial(_start, local),
            "To OTLP over HTTP": partial(_start, contenders.otlp_variables()),
            "After the frameworks": partial(_start, local, "import langchain.agents, pydantic_ai"),
        }
        figures = {title: estimate(times) for title, times in interleave(timers, seconds / 2).items()}
    rows = [[title, f"{added:.1f}"] for title, added in figures.items()]
    return table(["`import bagtag` and `setup()`", "Added ms"], rows)
