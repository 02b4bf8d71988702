"""What the hooks keep about one run of a graph."""

from dataclasses import dataclass

from bagtag.tracing.operations import Run, current_run


@dataclass(slots=True)
class GraphRun:
    invoking: object
    """The graph, from the call of its `invoke` until that calls its `stream`."""
    is_agent: bool
    streaming: bool


def current_graph_run() -> Run | None:
    """The innermost run, if it is a graph's. Its `detail` is a `GraphRun`."""
    run = current_run()
    return run if run is not None and type(run.detail) is GraphRun else None
