"""bagtag beside the other tracers, on the same work."""

from contextlib import ExitStack
from functools import partial
from operator import truediv
from typing import NamedTuple

from benchmarks import contenders
from benchmarks.processes import Process
from benchmarks.report import table
from benchmarks.rounds import Estimate, estimate, interleave, minus, plus, typical
from benchmarks.workloads import QUESTION, WORKLOADS

OURS, THROUGH_THEIRS = "bagtag", "bagtag, through the application's exporter"
FLOOR = "Floor: the SDK making bagtag's spans, with no export"
UNTRACED, CONTROL = "Untraced", "Control: untraced again"


class Comparison(NamedTuple):
    """Per run. `added` is in CPU milliseconds, and `ratios` are to the cheapest peer's."""

    workload: str
    content: bool
    rounds: int
    untraced: Estimate
    added: dict[str, Estimate]
    exports: dict[str, float]
    """The part of `added` that is encoding and sending."""
    ratios: dict[str, Estimate]
    spans: dict[str, float]
    bytes: dict[str, float]
    cheapest: str


def check(name, recorded, content, has_prompt=True):
    """A contender that recorded less than it was asked to, or more, would not be a fair comparison."""
    text = repr(recorded.spans)
    for expected in ("req-0", contenders.USER, contenders.SESSION, *contenders.TAGS):
        if expected not in text:
            raise RuntimeError(f"{name} recorded no span with {expected!r}")
    if has_prompt and (QUESTION in text) != content:
        raise RuntimeError(f"{name} {'left out' if content else 'recorded'} the prompt")


def _peers(workload):
    if workload == "pydantic-ai":
        return {"PydanticAI's own": contenders.pydantic_ai}
    client, agents = "openai:OpenAIInstrumentor", "openai_agents:OpenAIAgentsInstrumentor"
    if workload in ("openai", "openai-agents"):
        instrumentor = client if workload == "openai" else agents
        return {
            # Its instrumentor of OpenAI Agents leaves model spans to that of the client.
            "Official OTel GenAI": partial(contenders.official, instrumentors={client, instrumentor}),
            "OpenLLMetry": partial(contenders.openllmetry_with_baggage, instrumentor=instrumentor),
            "OpenInference": partial(contenders.openinference, instrumentor=instrumentor),
        }
    return {
        "Official OTel GenAI": contenders.official,
        "OpenLLMetry": contenders.openllmetry,
        "Langfuse handler": contenders.langfuse,
        "OpenInference": contenders.openinference,
    }


def compare(name, content, seconds):
    workload, peers = WORKLOADS[name], _peers(name)
    processes, recorded = {}, {}
    with ExitStack() as stack:

        def enter(label, contender):
            processes[label] = stack.enter_context(Process(contender, workload))
            recorded[label] = processes[label].warm_up()

        tracers = {
            OURS: contenders.ours,
            THROUGH_THEIRS: contenders.ours_on_the_applications_exporter,
        } | peers
        for label, contender in tracers.items():
            enter(label, partial(contender, content=content))
            check(label, recorded[label], content, has_prompt=name != "graph")
        enter(FLOOR, partial(contenders.floor, recorded[OURS].spans))
        enter(CONTROL, contenders.untraced)
        enter(UNTRACED, contenders.untraced)
        rounds = {label: each.round for label, each in processes.items()}
        times = interleave(rounds, seconds * workload.patience, rest_slow=True)
        exports = {label: typical(processes[label].export, seconds / 20) for label in tracers}

    untraced = times.pop(UNTRACED)
    extra = {label: plus(minus(each, untraced), exports.get(label, 0)) for label, each in times.items()}
    added = {label: estimate(each) for label, each in extra.items()}
    spans = {label: len(each.spans) for label, each in recorded.items()}
    rivals = [peer for peer in peers if name != "graph" or spans[peer] >= workload.size]
    cheapest = min(rivals, key=added.get)
    return Comparison(
        workload=name,
        content=content,
        rounds=len(untraced),
        untraced=estimate(untraced),
        added=added,
        exports=exports,
        ratios={label: estimate(each, extra[cheapest], of=truediv) for label, each in extra.items()},
        spans=spans,
        bytes={label: each.bytes for label, each in recorded.items()},
        cheapest=cheapest,
    )


def _title(result):
    return f"{WORKLOADS[result.workload].title}, content {'on' if result.content else 'off'}"


def detail(result):
    rows = [
        [
            label,
            f"{added:.2f}",
            f"{result.exports.get(label, 0):.2f}",
            f"{result.ratios[label].value:.2f}",
            f"{result.spans[label]:g}",
            f"{result.bytes[label]:,.0f}",
        ]
        for label, added in result.added.items()
    ]
    heading = f"**{_title(result)}.** Untraced: {result.untraced.value:.2f} ms. {result.rounds} rounds."
    head = ["Contender", "Added ms", "Of which export", "Ratio", "Spans", "Bytes"]
    return f"{heading}\n\n{table(head, rows)}"


def summary(results):
    """One row for each workload. A cell has a figure for each setting of content that was measured."""
    columns = {
        "Ratio": lambda each: f"{each.ratios[OURS]:.2f}",
        "bagtag, ms": lambda each: f"{each.added[OURS].value:.2f}",
        "Peer, ms": lambda each: f"{each.added[each.cheapest].value:.2f}",
        "Your exporter": lambda each: f"{each.ratios[THROUGH_THEIRS].value:.2f}",
        "Floor": lambda each: f"{each.ratios[FLOOR].value:.2f}",
    }
    rows = []
    for name in dict.fromkeys(each.workload for each in results):
        its_results = [each for each in results if each.workload == name]
        cells = [" / ".join(map(cell, its_results)) for cell in columns.values()]
        peers = " / ".join(dict.fromkeys(each.cheapest for each in its_results))
        rows.append([WORKLOADS[name].title, *cells, peers])
    settings = " / ".join(dict.fromkeys("on" if each.content else "off" for each in results))
    return table([f"Content {settings}", *columns, "Cheapest peer"], rows)
