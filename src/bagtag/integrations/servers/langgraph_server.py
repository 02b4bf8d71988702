"""The LangGraph server: a run belongs to the HTTP request that made it, and to the authenticated user.

The server stores a run, and a worker executes it later, perhaps in another process. So the request is
saved in the run's `configurable`, over anything that the caller put under that key, and is taken out
again before the graph sees it.
"""

from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from bagtag.compat.patching import Patches
from bagtag.context.model import RequestContext, new_id
from bagtag.context.request import bind
from bagtag.context.scope import Scope, active_state
from bagtag.context.state import State
from bagtag.context.values import usable_id
from bagtag.guard import Guard
from bagtag.propagation import jobs
from bagtag.propagation.inbound import inbound_of

# The server copies no key that starts with two underscores into a checkpoint's metadata.
KEY = "__bagtag_request__"

_guard = Guard("passing a request to a run of the LangGraph server")


def install(patches: Patches) -> None:
    wrappers = {
        # Every run, from a cron job too, is made by `create_valid_run`. That is imported by name all
        # over the server, so the hook is on the function that it gives the finished `configurable`.
        "langgraph_api.models.run:inject_current_trace_context": _save_request,
        "langgraph_api.worker_runtime:astream_state": _stream_in_request,
        "langgraph_api.utils:set_auth_ctx": _identify_user,
    }
    for target, wrapper in wrappers.items():
        patches.after_import(target.partition(":")[0], partial(patches.wrap, target, wrapper))


def _authenticated_user() -> str | None:
    """With no authentication configured, the server's user has an empty id."""
    utils = import_module("langgraph_api.utils")
    auth = utils.get_auth_ctx()
    return None if auth is None else usable_id(utils.get_user_id(auth.user))


def _identify_user(wrapped: Any, _: object, args: Any, kwargs: Any) -> None:
    """The server calls this as each of its routes begins."""
    wrapped(*args, **kwargs)
    with _guard:
        request, user_id = inbound_of(active_state()), _authenticated_user()
        # The application's own `identify()` may know better, as when a gateway signs in for its users.
        if request is not None and user_id and not (request.identified and request.identified.user_id):
            request.identify(RequestContext(user_id=user_id))
            request.claim_early_spans()


def _save_request(wrapped: Any, _: object, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    with _guard:
        configurable = args[0]
        configurable[KEY] = None
        state = active_state()
        request = inbound_of(state)
        if state is None or request is None:
            # A cron job, which the server runs as the user who made it.
            state = State(RequestContext(request_id=new_id(), user_id=_authenticated_user()))
        configurable[KEY] = {
            "context": jobs.dump(state),
            "headers": jobs.headers(),
            "trusted": request is not None and request.trusted,
        }


def _stream_in_request(wrapped: Any, _: object, args: Any, kwargs: Any) -> Any:
    with _guard:
        run, saved = _take_saved(args[0])
        with _scope_of(saved):
            return bind(wrapped(run, *args[1:], **kwargs))
    return wrapped(*args, **kwargs)


def _take_saved(run: Mapping[str, Any]) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """A copy of `run` without the saved request, which a `RemoteGraph` would send on, and that request."""
    config = run["kwargs"]["config"]
    configurable = dict(config["configurable"])
    saved = configurable.pop(KEY, None) or {}
    return {**run, "kwargs": {**run["kwargs"], "config": {**config, "configurable": configurable}}}, saved


def _scope_of(saved: Mapping[str, Any]) -> Scope:
    state = jobs.load(saved["context"]) if saved else None
    if state is None:
        state = State(RequestContext(request_id=new_id()))
    # The config and the context are the caller's, and a resume is never a worker's.
    state.inbound = state.config_is_claim = True
    state.trusted = saved.get("trusted") is True
    # With its own tracing on, the server has continued the trace in a span for the worker.
    span = trace.get_current_span()
    base = trace.set_span_in_context(span, Context()) if span.is_recording() else Context()
    return jobs.scope_of(state, saved.get("headers") or {}, base)
