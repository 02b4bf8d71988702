"""Finding a request in a small local store and in a full one."""

import random
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, time_ns
from uuid import UUID

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext

from bagtag import names, query
from bagtag.export.sinks.sqlite.writer import LocalExporter
from benchmarks.report import table
from benchmarks.rounds import interleave

_RUN = {names.OPERATION: "invoke_agent", names.RUN_MODE: "run", names.RUN_OUTCOME: "completed"}
_CHAT = {names.OPERATION: "chat", names.INPUT_TOKENS: 100, names.OUTPUT_TOKENS: 20}
_RESOURCE, _SCOPE = Resource({"service.name": "shop"}), InstrumentationScope(names.SCOPE)
_SPANS = 5


def _request(number, start, chance):
    ids = {
        names.REQUEST_ID: "req-1" if number == 1 else str(UUID(int=chance.getrandbits(128))),
        names.USER_ID: f"u-{number % 5000}",
        names.SESSION_ID: f"s-{number // 5}",
        names.TAGS: ("beta",),
        names.METADATA_PREFIX + "tenant": "acme",
    }
    trace_id = chance.getrandbits(128)
    root, *steps = (SpanContext(trace_id, chance.getrandbits(64), False) for _ in range(_SPANS))
    span = partial(ReadableSpan, resource=_RESOURCE, instrumentation_scope=_SCOPE, end_time=start + 10**8)
    return [
        *(span("chat m-1", step, root, attributes=ids | _CHAT, start_time=start + 1) for step in steps),
        span("invoke_agent support", root, attributes=ids | _RUN, start_time=start),
    ]


def fill(path, spans):
    exporter, chance, requests = LocalExporter(path), random.Random(0), spans // _SPANS
    began = time_ns() - requests * 10**9
    for first in range(0, requests, 100):
        batch = range(first, first + 100)
        exporter.export([span for n in batch for span in _request(n, began + n * 10**9, chance)])
    exporter.shutdown()


def _waited(call):
    start = perf_counter()
    call()
    return (perf_counter() - start) * 1e3


def _times(spans):
    with TemporaryDirectory() as folder:
        url = str(Path(folder, "spans.db"))
        fill(Path(url), spans)
        search = partial(query.search, url=url)

        def command(*words):
            return lambda: subprocess.check_output([sys.executable, "-m", "bagtag", *words, "--url", url])

        calls = {
            "`query.lookup(id)`": partial(query.lookup, "req-1", url=url),
            "`query.search()`": search,
            "`query.search(user_id=...)`": partial(search, user_id="u-7"),
            "`query.search(failed=True)`, no match": partial(search, failed=True),
            "`query.search(tags=...)`, no match": partial(search, tags="absent"),
            "`query.search(metadata=...)`, no match": partial(search, metadata={"tenant": "absent"}),
            "`bagtag show ID`, the whole process": command("show", "req-1"),
            "`bagtag find --session ID`, the whole process": command("find", "--session", "s-3"),
        }
        times = interleave({title: partial(_waited, call) for title, call in calls.items()}, 0)
    return {title: median(each.values()) for title, each in times.items()}


def lookup(spans):
    small, large = _times(1000), _times(spans)
    rows = [[title, f"{small[title]:,.1f}", f"{large[title]:,.1f}"] for title in small]
    return table(["Waiting time, ms", "1,000 spans", f"{spans:,} spans"], rows)
