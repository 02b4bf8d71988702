"""Every name that the manual promises. Taking one away is a break, and needs its step in the changelog.

The stored formats are pinned too: the local store by `tests/export/local_format_1.sql`, and the saved
context in `tests/context`.
"""

import inspect
import pkgutil
import re
from importlib.metadata import entry_points

import pytest

import bagtag
from bagtag import names
from tests.support.processes import ROOT, run, run_python

TOP_LEVEL = """Agent AgentResult RequestContext RequestContextBuilder ResumeError apaused_context bind current
    detached extract feedback flush identify inject paused_context request setup shutdown trace_id"""

MEMBERS = {
    "bagtag.RequestContext": """EMPTY child store platform_headers request_id user_id session_id tags metadata
        agent_id thread_id framework parent_id call_id created_at""",
    "bagtag.RequestContextBuilder": """build add_tag add_metadata with_request_id with_user_id with_session_id
        with_tags with_metadata with_agent_id with_thread_id with_framework with_parent_id""",
    "bagtag.Agent": "native tool run run_sync stream stream_sync resume resume_sync",
    "bagtag.AgentResult": "output is_interrupted interrupts request_context trace_id raw resume resume_sync",
    "bagtag.query": "lookup search NotFoundError BackendError Span SpanRef Event Story Summary Results",
    "bagtag.query.Story": "request_id spans summary",
    "bagtag.query.Summary": "request_id user_id session_id outcome error input_tokens output_tokens",
    "bagtag.asgi": "RequestContextMiddleware",
    "bagtag.wsgi": "RequestContextMiddleware",
    "bagtag.langfuse": "LangfuseSpanProcessor",
    "bagtag.structlog": "add_request_context",
    "bagtag.testing": "bagtag_spans",
    "bagtag.testing.Spans": "named runs contexts tree clear",
    "bagtag.cli.demo.models": "Call langchain_model pydantic_ai_model",
}

PARAMETERS = {
    "bagtag.setup": "capture_content trusted_hosts tracer_provider mask langfuse_project",
    "bagtag.feedback": "request_id name value comment",
    "bagtag.flush": "timeout",
    "bagtag.request": "context",
    "bagtag.inject": "headers",
    "bagtag.extract": "headers",
    "bagtag.paused_context": "graph config",
    "bagtag.Agent": "native model",
    "bagtag.asgi.RequestContextMiddleware": "app trust foundry",
    "bagtag.wsgi.RequestContextMiddleware": "app trust foundry",
    "bagtag.langfuse.LangfuseSpanProcessor": "public_key secret_key base_url",
    "bagtag.query.lookup": "request_id source url",
    "bagtag.query.search": "user_id session_id tags metadata failed since limit source url",
}

INSTRUMENTORS = {
    "aiohttp": "Aiohttp",
    "baggage": "Baggage",
    "celery": "Celery",
    "deepagents": "DeepAgents",
    "httpx": "Httpx",
    "httpx2": "Httpx2",
    "langchain": "LangChain",
    "langgraph": "LangGraph",
    "logging": "Logging",
    "mcp": "Mcp",
    "pydantic_ai": "PydanticAI",
    "requests": "Requests",
    "starlette": "Starlette",
    "threads": "Threads",
}

ATTRIBUTES = """
    bagtag.request_id bagtag.parent_id bagtag.agent_id bagtag.framework bagtag.tags bagtag.metadata.
    bagtag.run.mode bagtag.run.outcome bagtag.more_metadata bagtag.paused_user_id bagtag.node user.id
    session.id error.type gen_ai.conversation.id gen_ai.operation.name gen_ai.agent.name
    gen_ai.workflow.name gen_ai.provider.name gen_ai.request.model gen_ai.response.model
    gen_ai.response.finish_reasons gen_ai.response.time_to_first_chunk gen_ai.usage.input_tokens
    gen_ai.usage.output_tokens gen_ai.usage.cache_read.input_tokens gen_ai.tool.name gen_ai.tool.call.id
    gen_ai.input.messages gen_ai.output.messages gen_ai.tool.call.arguments gen_ai.tool.call.result
    gen_ai.retrieval.query.text gen_ai.retrieval.documents
"""

COMMANDS = {
    "show": "--html --json --all --from --url",
    "find": "--user --session --tag --meta --failed --since --limit --json --from --url",
    "run": "",
    "demo": "",
    "doctor": "",
}


def test_the_top_level_names_are_exactly_these():
    assert sorted(bagtag.__all__) == sorted(TOP_LEVEL.split())
    assert all(callable(getattr(bagtag, name)) for name in bagtag.__all__)


@pytest.mark.parametrize("owner", MEMBERS)
def test_members(owner):
    found = pkgutil.resolve_name(owner)
    present = {*dir(found), *getattr(found, "__annotations__", ())}
    assert set(MEMBERS[owner].split()) - present == set()


@pytest.mark.parametrize("function", PARAMETERS)
def test_parameters(function):
    present = inspect.signature(pkgutil.resolve_name(function)).parameters
    assert set(PARAMETERS[function].split()) - present.keys() == set()


@pytest.mark.parametrize("name", INSTRUMENTORS)
def test_instrumentors(name):
    (point,) = entry_points(group="opentelemetry_instrumentor", name=f"bagtag_{name}")
    assert point.load() is pkgutil.resolve_name(f"bagtag.instrumentors:{INSTRUMENTORS[name]}Instrumentor")


def test_the_other_entry_points():
    for group in ("console_scripts", "pytest11"):
        (point,) = entry_points(group=group, name="bagtag")
        assert point.load()


def test_span_attributes_are_written_and_documented():
    written = {value for value in vars(names).values() if isinstance(value, str)}
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in ATTRIBUTES.split() if name not in written or name not in manual] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command):
    options = re.findall(r"--[a-z-]+", run("bagtag", command, "--help").stdout)
    assert {"--help", *COMMANDS[command].split()} - set(options) == set()


def test_importing_bagtag_loads_nothing_else():
    done = run_python("""
        import sys, bagtag
        print([name for name in sys.modules if name.startswith(("bagtag.", "opentelemetry", "pydantic"))])
    """)
    assert done.stdout == "[]\n"
