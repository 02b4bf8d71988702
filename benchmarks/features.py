"""What each option adds to a run, and what bagtag adds to a queue and to a framework's own spans."""

import asyncio
import queue
import re
from contextlib import ExitStack
from functools import partial
from time import process_time

from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import bagtag
from benchmarks import contenders
from benchmarks.processes import Process, apart
from benchmarks.report import table
from benchmarks.rounds import estimate, interleave, minus, plus, typical
from benchmarks.workloads import SELF_TRACING, WORKLOADS

_EMAIL = re.compile(r"\b[\w.+-]+@[\w-]+\.[\w.]+")


def _masked():
    return contenders.ours(content=True, mask=partial(_EMAIL.sub, "[email]"))


def _with_metrics():
    metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
    return contenders.ours()


def _to_langfuse(content=False):
    return contenders.ours(content, contenders.langfuse_variables())


OPTIONS = {
    "The defaults, to OTLP": contenders.ours,
    "Not sampled": contenders.ours_unsampled,
    "Metrics": _with_metrics,
    "Content": partial(contenders.ours, content=True),
    "Content, and a mask of one regular expression": _masked,
    "To Langfuse": _to_langfuse,
    "To Langfuse, with content": partial(_to_langfuse, content=True),
}


def _added(workload, choices, seconds):
    """For each of `choices`, the milliseconds over a plain SDK set-up's, with the export of both."""
    with ExitStack() as stack:
        processes = {}
        for title, contender in {**choices, None: contenders.untraced}.items():
            processes[title] = stack.enter_context(Process(contender, workload._replace(copies=2)))
            processes[title].warm_up()
        times = interleave({title: each.round for title, each in processes.items()}, seconds)
        exports = {title: typical(each.export, seconds / 20) for title, each in processes.items()}
    return {
        title: estimate(plus(minus(times[title], times[None]), exports[title] - exports[None]))
        for title in choices
    }


def _put_and_get(kind, seconds, calls=2000):
    """Added microseconds for each of `put` and `get`, within a request."""

    def time():
        jobs = kind()
        with bagtag.request(user_id=contenders.USER):
            start = process_time()
            for _ in range(calls):
                jobs.put_nowait(None)
                jobs.get_nowait()
            return (process_time() - start) / calls / 2 * 1e6

    without = typical(time, seconds)
    contenders.ours()
    return typical(time, seconds) - without


def options(seconds):
    small, large = (_added(WORKLOADS[name], OPTIONS, seconds) for name in ("agent", "history"))
    rows = [[title, f"{small[title].value:.2f}", f"{large[title].value:.2f}"] for title in OPTIONS]
    return table(["Added to the agent's run, ms", "1 message", "100 messages"], rows)


def frameworks(seconds):
    choices = {"As deployed": contenders.ours, "Your exporter": contenders.ours_on_the_applications_exporter}
    rows = [
        [workload.title, *(f"{added:.2f}" for added in _added(workload, choices, seconds / 2).values())]
        for workload in SELF_TRACING.values()
    ]
    return table(["Added to the framework's own spans, ms", *choices], rows)


def queues(seconds):
    kinds = {"`queue.Queue`": queue.Queue, "`asyncio.Queue`": asyncio.Queue}
    rows = [[title, f"{apart(_put_and_get, kind, seconds / 50):.2f}"] for title, kind in kinds.items()]
    return table(["Each `put` or `get`", "Added µs"], rows)
