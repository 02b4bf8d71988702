"""A Celery task belongs to the request that sent it. The broker is trusted, as the application's own."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from celery import signals  # type: ignore[import-untyped]
from opentelemetry.context import Context

from bagtag.compat.patching import Patches
from bagtag.context import serialization
from bagtag.context.model import Provenance, construct_unvalidated, provenance_of
from bagtag.context.scope import OTEL, Scope, State, active_state, detached
from bagtag.guard import Guard, warn_once
from bagtag.propagation import baggage
from bagtag.propagation.headers import read, remote_parent
from bagtag.propagation.traceparent import trace_headers

HEADER = "bagtag"

_guard = Guard("passing a request to a Celery task")


def install(patches: Patches) -> None:
    signals.before_task_publish.connect(_publish, weak=False)
    patches.on_undo(lambda: signals.before_task_publish.disconnect(_publish))
    # Not the prerun and postrun signals, which come in an order that other tracers' scopes do not nest in.
    patches.replace("celery.app.task:Task.__trace__", lambda _: property(_get_tracer, _set_tracer))


def _publish(headers: dict[str, Any] | None = None, **_: object) -> None:
    state = active_state()
    if state is None or headers is None:
        return
    with _guard:
        added = trace_headers()
        if theirs := baggage.foreign(baggage.baggage_in(OTEL.get())):
            added["baggage"] = baggage.write(theirs)
        # A retry brings the headers of the attempt before it. Any others are the application's.
        headers.update(added if HEADER in headers else added | headers)
        headers[HEADER] = json.dumps(_dump(state))


def _dump(state: State) -> dict[str, Any]:
    provenance = provenance_of(state.context)
    # Without its user, the session proves nothing.
    unproven = provenance & (Provenance.SESSION_FROM_CALLER | Provenance.USER_FROM_FOUNDRY)
    context = construct_unvalidated(
        baggage.outgoing_fields(state.context), Provenance.SESSION_FROM_CALLER if unproven else 0
    )
    return {**serialization.dump(context), "inbound": state.inbound}


def _get_tracer(task: object) -> Any:
    """The function with which a worker runs the task, with its signals, logs and callbacks."""
    tracer = vars(task).get("__trace__")
    return tracer and partial(_run, tracer)


def _set_tracer(task: object, tracer: Any) -> None:
    vars(task)["__trace__"] = tracer


def _run(tracer: Any, uuid: str, args: Any, kwargs: Any, request: Mapping[str, Any] | None = None) -> Any:
    scope = None
    with _guard:
        # Message protocol 1 keeps the headers apart.
        scope = _scope_of(request or {}) or _scope_of((request or {}).get("headers") or {})
    with scope or detached():
        return tracer(uuid, args, kwargs, request)


def _scope_of(headers: Mapping[str, Any]) -> Scope | None:
    if HEADER not in headers:
        return None
    try:
        sent = json.loads(headers[HEADER])
        context = serialization.load(sent)
    except (TypeError, ValueError):
        context = None
    if context is None or context.request_id is None:
        warn_once("A Celery task's `bagtag` header is damaged or from a newer release, so it is ignored")
        return None
    state = State(context, inbound=sent.get("inbound") is True)
    found = read(headers)
    return Scope(state, state.into(remote_parent(found, baggage.parse(found.get("baggage", "")), Context())))
