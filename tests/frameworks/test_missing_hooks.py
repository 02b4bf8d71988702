"""Private hooks will move. Losing one costs its own spans, and never the context or the run's span."""

import importlib
import inspect

import langchain_core.embeddings.embeddings  # noqa: F401
import pytest
from langgraph.pregel._loop import SyncPregelLoop

import bagtag
from bagtag import runtime
from bagtag.cli.demo.models import langchain_model
from bagtag.compat import patching
from bagtag.integrations import activation
from bagtag.registry import INTEGRATIONS
from tests.support.frameworks import WAYS, Carrier, LangGraph, PydanticAI, call
from tests.support.spans import values

PRIVATE = {
    "run_with_retry": LangGraph,
    "arun_with_retry": LangGraph,
    "_suppress_interrupt": LangGraph,
    "_apregel_stream_v3": LangGraph,
    "_prepare_state_snapshot": LangGraph,
    "_aprepare_state_snapshot": LangGraph,
    "map_debug_checkpoint": LangGraph,
    next(name for name in vars(SyncPregelLoop) if name.endswith("_after_previous")): LangGraph,
    "_generate_with_cache": LangGraph,
    "_agenerate_with_cache": LangGraph,
    "_achat_model_stream_v3": LangGraph,
    "_iter_v2_events": LangGraph,
    "_aiter_v2_events": LangGraph,
    "_validate_tool_call": LangGraph,
    "__init_subclass__": LangGraph,
    "_make_validation_failure": PydanticAI,
    "execute_output_function": PydanticAI,
    "_handle_structured_output_error": LangGraph,
    "validate": PydanticAI,
    "_prepare_model": PydanticAI,
    "model_request": PydanticAI,
    "model_request_stream": PydanticAI,
    "_infer_name": PydanticAI,
    "_get_deps": PydanticAI,
}


def test_the_list_has_every_private_hook(bagtag_spans):
    LangGraph(), PydanticAI(), importlib.import_module("pydantic_ai.direct")
    hooks = [
        hook
        for name in ("pydantic_ai", "langchain", "langgraph")
        for hook in runtime.current.patches[name].active
    ]
    private = {hook.replace(":", ".").rpartition(".")[2] for hook in hooks if "._" in hook or ":_" in hook}
    private.discard("_response_to_result")  # Of Gemini's package, if another test has loaded it.
    assert private == PRIVATE.keys() - {"_infer_name", "_get_deps"}


@pytest.mark.parametrize("hook", PRIVATE)
def test_the_context_and_the_runs_span_survive(hook, bagtag_spans, monkeypatch, caplog):
    class Hiding:
        """The framework still needs the function, so it is hidden from bagtag alone."""

        @staticmethod
        def getattr_static(owner, name):
            return inspect.getattr_static(owner, "gone" if name == hook else name)

    importlib.import_module("pydantic_ai.direct")
    framework = PRIVATE[hook]
    agent = framework(lambda carrier: seen.append(carrier.request_context.user_id) or "done")
    monkeypatch.setattr(patching, "inspect", Hiding)
    for row in INTEGRATIONS.values():
        activation.disable(row)
    bagtag.setup()

    seen = []
    with bagtag.request(user_id="u"):
        for way in WAYS:
            call(agent, way, Carrier())
        langchain_model("hi").invoke("hi")
    assert seen == ["u"] * 4
    assert [run.name for run in bagtag_spans.runs] == [framework.root] * 4 + ["chat scripted-1"]
    assert values(bagtag_spans, "user.id") == {"u"}
    (warning,) = caplog.records
    assert hook in warning.getMessage()
