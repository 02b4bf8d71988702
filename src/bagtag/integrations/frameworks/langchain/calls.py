"""A LangChain call is a step of the run around it, or else a run of its own."""

from typing import Any

from bagtag.context.values import usable_id
from bagtag.tracing.genai import Described, workflow
from bagtag.tracing.runs import Run
from bagtag.tracing.steps import Step

FRAMEWORK = "langchain"


def name_of(runnable: Any, config: Any = None) -> str:
    return str((isinstance(config, dict) and config.get("run_name")) or runnable.get_name())


def start(run: Run | None, described: Described, runnable: Any, *, streaming: bool = False) -> Step:
    if run is not None:
        return Step(*described, runnable)
    name = described[0].partition(" ")[2]
    return Run(
        *described, runnable, known={"agent_id": usable_id(name), "framework": FRAMEWORK}, streaming=streaming
    )


def only_a_run(run: Run | None, runnable: Any, *, streaming: bool = False) -> Step | None:
    """For a call that gets no span of its own kind: it still needs a request."""
    return None if run is not None else start(None, workflow(name_of(runnable)), None, streaming=streaming)
