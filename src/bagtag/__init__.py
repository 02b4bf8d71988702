"""Which request, user and session caused this? One context through your agents, onto every span.

Importing bagtag patches nothing and starts nothing. Each name below loads when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bagtag import asgi as asgi
    from bagtag import langfuse as langfuse
    from bagtag import query as query
    from bagtag import structlog as structlog
    from bagtag import wsgi as wsgi
    from bagtag._setup import flush as flush
    from bagtag._setup import setup as setup
    from bagtag._setup import shutdown as shutdown
    from bagtag.agent.agent import Agent as Agent
    from bagtag.agent.pauses import ResumeError as ResumeError
    from bagtag.agent.results import AgentResult as AgentResult
    from bagtag.context.builder import RequestContextBuilder as RequestContextBuilder
    from bagtag.context.model import RequestContext as RequestContext
    from bagtag.context.request import bind as bind
    from bagtag.context.request import detached as detached
    from bagtag.context.request import request as request
    from bagtag.context.runs import trace_id as trace_id
    from bagtag.context.scope import current as current
    from bagtag.integrations.frameworks.langgraph.checkpoints import apaused_context as apaused_context
    from bagtag.integrations.frameworks.langgraph.checkpoints import paused_context as paused_context
    from bagtag.propagation.headers import extract as extract
    from bagtag.propagation.headers import inject as inject
    from bagtag.propagation.inbound import identify as identify
    from bagtag.scores.api import feedback as feedback

_HOMES = {
    "Agent": "agent.agent",
    "AgentResult": "agent.results",
    "RequestContext": "context.model",
    "RequestContextBuilder": "context.builder",
    "ResumeError": "agent.pauses",
    "apaused_context": "integrations.frameworks.langgraph.checkpoints",
    "bind": "context.request",
    "current": "context.scope",
    "detached": "context.request",
    "extract": "propagation.headers",
    "feedback": "scores.api",
    "flush": "_setup",
    "identify": "propagation.inbound",
    "inject": "propagation.headers",
    "paused_context": "integrations.frameworks.langgraph.checkpoints",
    "request": "context.request",
    "setup": "_setup",
    "shutdown": "_setup",
    "trace_id": "context.runs",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name in ("asgi", "langfuse", "query", "structlog", "wsgi"):
            return import_module(f"bagtag.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'bagtag' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"bagtag.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return list(_HOMES)
