"""bagtag beside the other tracers, on the same work."""

from contextlib import ExitStack
from functools import partial
from operator import truediv
from typing import NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import contenders
from benchmarks.processes import Process, receiver
from benchmarks.report import table
from benchmarks.rounds import Estimate, estimate, interleave, minus
from benchmarks.workloads import QUESTION, WORKLOADS

TARGET = 0.4
OURS, SENDING = "bagtag", "bagtag, own OTLP over HTTP"
EMPTY, FILLED = "Floor: empty spans", "Floor: bagtag's attributes"
UNTRACED, CONTROL = "Untraced", "Control: untraced again"


class Recorded(NamedTuple):
    """What a round exported. Each span is its name and attributes."""

    spans: list[tuple[str, dict]]
    bytes: int


class Comparison(NamedTuple):
    """Per run. `added` is in CPU milliseconds, and `ratios` are to the cheapest peer's."""

    workload: str
    content: bool
    rounds: int
    untraced: Estimate
    added: dict[str, Estimate]
    ratios: dict[str, Estimate]
    spans: dict[str, float]
    bytes: dict[str, float]
    cheapest: str


def _plain(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_plain(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return {pair.key: _plain(pair.value) for pair in value.kvlist_value.values}
    return kind and getattr(value, kind)


def decode(payloads):
    spans = [
        (span.name, {pair.key: _plain(pair.value) for pair in span.attributes})
        for payload in payloads
        for resource in ExportTraceServiceRequest.FromString(payload).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]
    return Recorded(spans, sum(map(len, payloads)))


def check(name, recorded, content, has_prompt=True):
    """A contender that recorded less than it was asked to, or more, would not be a fair comparison."""
    text = repr(recorded.spans)
    for expected in ("req-0", contenders.USER, contenders.SESSION, *contenders.TAGS):
        if expected not in text:
            raise RuntimeError(f"{name} recorded no span with {expected!r}")
    if has_prompt and (QUESTION in text) != content:
        raise RuntimeError(f"{name} {'left out' if content else 'recorded'} the prompt")


def _peers(workload, url):
    if workload == "pydantic-ai":
        return {"PydanticAI's own": contenders.pydantic_ai}
    return {
        "Official OTel GenAI": contenders.official,
        "OpenLLMetry": contenders.openllmetry,
        "Langfuse handler": partial(contenders.langfuse, url=url),
        "OpenInference": contenders.openinference,
    }


def compare(name, content, seconds):
    workload = WORKLOADS[name]
    processes, recorded = {}, {}
    with ExitStack() as stack:
        url, received = stack.enter_context(receiver())

        def enter(label, contender):
            processes[label] = stack.enter_context(Process(contender, workload))
            received.clear()
            recorded[label] = decode(processes[label].warm_up() or received)

        peers = _peers(name, url)
        variables = contenders.otlp_variables(url)
        tracers = {OURS: contenders.ours, SENDING: partial(contenders.ours_sending, variables), **peers}
        for label, contender in tracers.items():
            enter(label, partial(contender, content=content))
            check(label, recorded[label], content, has_prompt=name != "graph")
        one_run = recorded[OURS].spans[: len(recorded[OURS].spans) // workload.runs]
        enter(FILLED, partial(contenders.floor, one_run))
        enter(EMPTY, partial(contenders.floor, [(span, None) for span, _ in one_run]))
        enter(CONTROL, contenders.untraced)
        enter(UNTRACED, contenders.untraced)
        times = interleave({label: each.round for label, each in processes.items()}, seconds, rest_slow=True)

    untraced = times.pop(UNTRACED)
    extra = {label: minus(each, untraced) for label, each in times.items()}
    added = {label: estimate(each) for label, each in extra.items()}
    spans = {label: len(each.spans) / workload.runs for label, each in recorded.items()}
    rivals = [peer for peer in peers if name != "graph" or spans[peer] >= workload.size]
    cheapest = min(rivals, key=added.get)
    ratios = {label: estimate(each, extra[cheapest], of=truediv) for label, each in extra.items()}
    sizes = {label: each.bytes / workload.runs for label, each in recorded.items()}
    return Comparison(name, content, len(untraced), estimate(untraced), added, ratios, spans, sizes, cheapest)


def _title(result):
    return f"{WORKLOADS[result.workload].title}, content {'on' if result.content else 'off'}"


def detail(result):
    rows = [
        [
            label,
            f"{added:.2f}",
            f"{result.ratios[label].value:.2f}",
            f"{result.spans[label]:g}",
            f"{result.bytes[label]:,.0f}",
        ]
        for label, added in result.added.items()
    ]
    heading = f"**{_title(result)}.** Untraced: {result.untraced.value:.2f} ms. {result.rounds} rounds."
    return f"{heading}\n\n{table(['Contender', 'Added ms', 'Ratio', 'Spans', 'Bytes'], rows)}"


def summary(results):
    rows = [
        [
            WORKLOADS[each.workload].title,
            "on" if each.content else "off",
            f"{each.added[OURS].value:.2f}",
            f"{each.added[each.cheapest].value:.2f} {each.cheapest}",
            f"{each.ratios[OURS]:.2f}",
            f"{each.ratios[FILLED].value:.2f}",
            each.ratios[OURS].verdict(TARGET),
        ]
        for each in results
    ]
    head = ["Workload", "Content", "bagtag, ms", "Cheapest peer, ms", "Ratio", "Floor's", f"At most {TARGET}"]
    return table(head, rows)
