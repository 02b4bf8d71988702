"""Starlette and FastAPI apps get the middleware, outside all of their own. Foundry's host is such an app."""

from typing import Any

from bagtag.compat.patching import Patches
from bagtag.context.scope import active_state
from bagtag.guard import Guard
from bagtag.propagation import asgi
from bagtag.propagation.inbound import inbound_of
from bagtag.propagation.trust import BELIEVE_NOBODY, AutomaticPolicy, Policy

_FASTAPI = "fastapi.applications"
_FOUNDRY = "azure.ai.agentserver.core._request_id"

_BELIEVE_EVERYBODY = Policy(trust=True, foundry=False)

_guard = Guard("reading what Foundry's host says of a request")


def install(patches: Patches) -> None:
    automatic = AutomaticPolicy()

    def policy_of(app: Any) -> Policy:
        by_hand = [each for each in app.user_middleware if hasattr(each.cls, "decides_bagtag_trust")]
        if not by_hand:
            return automatic.policy
        # One added by hand decides when the request reaches it, since it may rely on those before it.
        # The server span starts earlier, and whether it is sampled depends on what can be known now.
        if all(getattr(each, "kwargs", {}).get("trust") is True for each in by_hand):
            return _BELIEVE_EVERYBODY
        return BELIEVE_NOBODY

    call = asgi.automatic_middleware(policy_of)
    patches.wrap("starlette.applications:Starlette.__call__", call)
    # FastAPI starts its server span before it calls Starlette.
    patches.after_import(_FASTAPI, lambda: patches.wrap(f"{_FASTAPI}:FastAPI.__call__", call))
    patches.after_import(_FOUNDRY, lambda: _hook_foundrys_host(patches))


def _hook_foundrys_host(patches: Patches) -> None:
    patches.wrap(f"{_FOUNDRY}:_resolve_request_id", _adopt_hosts_id)
    patches.wrap("opentelemetry.baggage:set_baggage", _adopt_hosts_member)


def _adopt_hosts_id(wrapped: Any, _: object, args: Any, kwargs: Any) -> Any:
    """The host answers with an `x-request-id` of its own choosing, which must find the request."""
    hosts_id = wrapped(*args, **kwargs)
    with _guard:
        if (request := inbound_of(active_state())) is not None:
            request.adopt_id(hosts_id)
    return hosts_id


def _adopt_hosts_member(wrapped: Any, _: object, args: Any, kwargs: Any) -> Any:
    """The host finds the session and the conversation in the request's body, and puts them in the baggage."""
    with _guard:
        if len(args) >= 2 and (request := inbound_of(active_state())) is not None:
            request.adopt_member(args[0], args[1])
    return wrapped(*args, **kwargs)
