"""Everything that bagtag patches, one row for each library or mechanism.

`setup()`, the instrumentors, `doctor` and the manual all follow this table. It is plain data, so any
layer may read it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Integration:
    """One row. Its `module` has one function, `install(patches)`, which makes all its changes."""

    name: str
    """Its entry point, and its name in `OTEL_PYTHON_DISABLED_INSTRUMENTATIONS`, is `bagtag_<name>`."""
    title: str
    """Its instrumentor is `bagtag.instrumentors.<title>Instrumentor`."""
    module: str
    """A name that starts with a dot is within `bagtag.integrations`."""
    after_import: str
    """`module` is loaded and installed once this module has been imported, and not before."""
    package: str | None = None
    """The distribution that it patches, or `None` for one that is always there."""
    versions: str = ""
    """The tested versions of `package`, such as `>=1.2,<2`."""
    requires: tuple[str, ...] = ()
    """The rows that are switched on with it."""
    always: bool = False
    """Whether it is switched on with any other row."""
    control_flow: Mapping[str, Literal["completed", "interrupted", "cancelled", "failed"]] = field(
        default_factory=dict
    )
    """The outcome that each of the library's own exceptions stands for, by `top_level_package.Class`.

    They go by name because one framework's exceptions pass through another's spans.
    """
    native_scopes: tuple[str, ...] = ()
    """The instrumentation scopes of a library that traces itself as soon as a provider exists."""


_FRAMEWORKS = (
    Integration(
        name="pydantic_ai",
        title="PydanticAI",
        module=".frameworks.pydantic_ai",
        after_import="pydantic_ai",
        package="pydantic-ai-slim",
        versions=">=2.82,<3",
        requires=("openai", "anthropic"),
        control_flow={
            "pydantic_ai.ApprovalRequired": "interrupted",
            "pydantic_ai.CallDeferred": "interrupted",
            "pydantic_ai.RunTimedOut": "failed",
            "pydantic_ai.RunCancelled": "cancelled",
        },
    ),
    Integration(
        name="langchain",
        title="LangChain",
        module=".frameworks.langchain",
        after_import="langchain_core",
        package="langchain-core",
        versions=">=1.5.4,<2",
        requires=("langgraph", "openai", "anthropic"),
    ),
    Integration(
        name="langgraph",
        title="LangGraph",
        module=".frameworks.langgraph",
        after_import="langgraph.pregel.main",
        package="langgraph",
        versions=">=1.2,<2",
        requires=("langchain",),
        control_flow={
            "langgraph.GraphInterrupt": "interrupted",
            "langgraph.GraphDrained": "interrupted",
            "langgraph.GraphBubbleUp": "completed",
        },
    ),
    Integration(
        name="deepagents",
        title="DeepAgents",
        module=".frameworks.deepagents",
        after_import="deepagents",
        package="deepagents",
        versions=">=0.6,<1",
        requires=("langchain", "langgraph"),
    ),
    Integration(
        name="openai", title="OpenAI", module=".frameworks.openai", after_import="openai", package="openai"
    ),
    Integration(
        name="anthropic",
        title="Anthropic",
        module=".frameworks.anthropic",
        after_import="anthropic",
        package="anthropic",
        native_scopes=("com.anthropic.sdk.python",),
    ),
    Integration(
        name="openai_agents",
        title="OpenAIAgents",
        module=".frameworks.openai_agents",
        after_import="agents.run_state",  # Many applications have an `agents.run` of their own.
        package="openai-agents",
        versions=">=0.30,<1",
    ),
    Integration(
        name="agent_framework",
        title="AgentFramework",
        module=".frameworks.agent_framework",
        after_import="agent_framework",
        package="agent-framework-core",
        versions=">=1.26,<2",
        control_flow={"agent_framework.WorkflowInterrupted": "interrupted"},
        native_scopes=("agent_framework",),
    ),
    Integration(
        name="google_adk",
        title="GoogleADK",
        module=".frameworks.google_adk",
        after_import="google.adk.runners",
        package="google-adk",
        versions=">=2.17,<3",
        control_flow={"google.NodeInterruptedError": "interrupted"},
        native_scopes=("gcp.vertex.agent",),
    ),
    Integration(
        name="strands",
        title="Strands",
        module=".frameworks.strands",
        after_import="strands",
        package="strands-agents",
        versions=">=1.72,<2",
        native_scopes=("strands.telemetry.tracer",),
    ),
)

_SERVERS = (
    Integration(
        name="starlette",
        title="Starlette",
        module=".servers.starlette",
        after_import="starlette.applications",
        package="starlette",
        requires=("baggage",),
    ),
    Integration(
        name="flask",
        title="Flask",
        module=".servers.flask",
        after_import="flask.app",
        package="flask",
        requires=("baggage",),
    ),
    Integration(
        name="django",
        title="Django",
        module=".servers.django",
        after_import="django",
        package="django",
        requires=("baggage",),
    ),
    Integration(
        name="mcp",
        title="Mcp",
        module=".servers.mcp",
        after_import="mcp",
        package="mcp",
        requires=("baggage",),
        native_scopes=("mcp-python-sdk", "fastmcp"),
    ),
    Integration(
        name="langgraph_server",
        title="LangGraphServer",
        module=".servers.langgraph_server",
        after_import="langgraph_api",
        package="langgraph-api",
        requires=("langgraph", "starlette"),
    ),
)

_HTTP_CLIENTS = (
    Integration(
        name="httpx",
        title="Httpx",
        module=".http_clients.httpx",
        after_import="httpx",
        package="httpx",
        requires=("baggage",),
    ),
    Integration(
        name="httpx2",
        title="Httpx2",
        module=".http_clients.httpx2",
        after_import="httpx2",
        package="httpx2",
        requires=("baggage",),
    ),
    Integration(
        name="requests",
        title="Requests",
        module=".http_clients.requests",
        after_import="requests",
        package="requests",
        requires=("baggage",),
    ),
    Integration(
        name="aiohttp",
        title="Aiohttp",
        module=".http_clients.aiohttp",
        after_import="aiohttp",
        package="aiohttp",
        requires=("baggage",),
    ),
)

_WORKERS = (
    Integration(
        name="threads", title="Threads", module=".workers.threads", after_import="concurrent.futures.thread"
    ),
    Integration(
        name="processes",
        title="Processes",
        module=".workers.processes",
        after_import="multiprocessing.process",
    ),
    Integration(name="queues", title="Queues", module=".workers.queues", after_import="queue"),
    Integration(
        name="saved_contexts",
        title="SavedContexts",
        module=".workers.saved_contexts",
        after_import="opentelemetry.context",
        always=True,
    ),
    Integration(name="asyncio", title="Asyncio", module=".workers.asyncio", after_import="asyncio"),
    Integration(
        name="apscheduler",
        title="APScheduler",
        module=".workers.apscheduler",
        after_import="apscheduler",
        package="apscheduler",
        versions=">=3.9,<4",
    ),
    Integration(
        name="celery",
        title="Celery",
        module=".workers.celery",
        after_import="celery.app.task",
        package="celery",
        requires=("baggage",),
    ),
)

_PROCESS_WIDE = (
    Integration(
        name="baggage", title="Baggage", module=".baggage", after_import="opentelemetry.baggage.propagation"
    ),
    Integration(name="logging", title="Logging", module=".logging", after_import="logging"),
    Integration(name="carriers", title="Carriers", module=".carriers", after_import="bagtag", always=True),
    Integration(
        name="tracer_provider",
        title="TracerProvider",
        module=".tracer_provider",
        after_import="opentelemetry.trace",
        always=True,
    ),
    Integration(
        name="process_exit", title="ProcessExit", module=".process_exit", after_import="os", always=True
    ),
)

INTEGRATIONS = {row.name: row for row in (*_FRAMEWORKS, *_SERVERS, *_HTTP_CLIENTS, *_WORKERS, *_PROCESS_WIDE)}
