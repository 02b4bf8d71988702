"""What follows from where a context's values came from: what may be sent on, and what they prove."""

from collections.abc import Collection

from bagtag.context.model import (
    RequestContext,
    construct_unvalidated,
    is_made_up,
    locals_of,
    maker_of,
    origins_of,
    proven_user,
    tenant_of,
)
from bagtag.context.origins import PROVISIONAL, MadeBy, Origin
from bagtag.context.values import Metadata

__all__ = [
    "Origin",
    "is_from_run",
    "may_act_for",
    "may_resume",
    "outgoing",
    "thread_is_generated",
    "thread_is_inferred",
    "user_is_from_foundry",
    "without_labels",
]

_NEVER_SENT = (*PROVISIONAL, Origin.FOUNDRY)


def outgoing(context: RequestContext) -> RequestContext:
    """What another service may be told: no labels, no user of Foundry's, and nothing that a run inferred."""
    sent = _without(context, _NEVER_SENT)
    if sent.session_id is not None and user_is_from_foundry(context):
        # Without its user, the session would pass for one that all anonymous requests share.
        origins = {**origins_of(sent), "session_id": Origin.CALLER}
        return construct_unvalidated(sent.__dict__, origins, locals_of(sent))
    return sent


def without_labels(context: RequestContext) -> RequestContext:
    """The context as it would be if no framework's configuration had labelled it."""
    return _without(context, (Origin.LABEL,))


def user_is_from_foundry(context: RequestContext) -> bool:
    """Whether Azure AI Foundry named the user."""
    return origins_of(context).get("user_id") is Origin.FOUNDRY


def thread_is_generated(context: RequestContext) -> bool:
    """Whether the thread id was made up for one run, and so does not stand for a conversation."""
    if context.thread_id is None:
        return False
    return origins_of(context).get("thread_id") is Origin.GENERATED or is_made_up(context.thread_id)


def thread_is_inferred(context: RequestContext) -> bool:
    """Whether a run supplied the thread id, as opposed to the application."""
    return origins_of(context).get("thread_id") in PROVISIONAL


def is_from_run(context: RequestContext) -> bool:
    """Whether this is a run's own context, as a tool sees it."""
    return maker_of(context) is MadeBy.RUN


def may_act_for(resumer: RequestContext, paused: RequestContext, *, inbound: bool) -> bool:
    """Whether a resume goes on as the paused user: it is that user, or a worker that names nobody."""
    if _is_another_tenant(resumer, paused):
        return False
    user = proven_user(resumer)
    if user is None:
        return not inbound
    return user == proven_user(paused)


def may_resume(resumer: RequestContext, paused: RequestContext, *, inbound: bool) -> bool:
    """Whether `bagtag.Agent` lets a resume happen: for whoever may act for its user, or if it has none."""
    if proven_user(paused) is None:
        return not _is_another_tenant(resumer, paused)
    return may_act_for(resumer, paused, inbound=inbound)


def _is_another_tenant(resumer: RequestContext, paused: RequestContext) -> bool:
    tenant = tenant_of(resumer)
    return tenant is not None and tenant_of(paused) not in (None, tenant)


def _without(context: RequestContext, unwanted: Collection[Origin]) -> RequestContext:
    origins = origins_of(context)
    dropped = {name for name, origin in origins.items() if origin in unwanted}
    if not dropped:
        return context
    fields = context.__dict__.copy()
    for name in dropped & fields.keys():
        fields[name] = None
    fields["tags"] = tuple(tag for tag in context.tags if f"tags.{tag}" not in dropped)
    fields["metadata"] = Metadata(
        {key: value for key, value in context.metadata.items() if f"metadata.{key}" not in dropped}
    )
    kept = {name: origin for name, origin in origins.items() if name not in dropped}
    return construct_unvalidated(fields, kept, locals_of(context))
