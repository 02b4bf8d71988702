"""What Azure AI Foundry tells a hosted agent about each request."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from bagtag.context.model import (
    CALL_ID_HEADER,
    UNSET,
    RequestContext,
    construct_unvalidated,
    locals_of,
    origins_of,
)
from bagtag.context.origins import Origin
from bagtag.context.values import usable_id

USER_HEADER = "x-agent-user-id"
HEADERS = (USER_HEADER, CALL_ID_HEADER)

MEMBER_FIELDS = {
    "azure.ai.agentserver.session_id": "session_id",
    "azure.ai.agentserver.conversation_id": "thread_id",
}
"""The baggage members in which Foundry names a request's session and conversation."""

# A caller chooses both, so neither may select a store or a checkpoint's thread by itself.
_ORIGINS = {"user_id": Origin.FOUNDRY, "session_id": Origin.CALLER, "thread_id": Origin.INFERRED}
_is_call_id = re.compile(r"[ -~]{1,4096}").fullmatch


@dataclass(frozen=True)
class Foundry:
    """The platform in front of this process. It sets its headers itself, so they are believed."""

    session_id: str | None
    """The session that this process was started for, unless a request names another."""

    def context_in(self, headers: Mapping[str, str], members: Mapping[str, str]) -> RequestContext:
        call_id = headers.get(CALL_ID_HEADER, "").strip()
        fields = {
            "user_id": usable_id(headers.get(USER_HEADER)),
            "session_id": usable_id(self.session_id),
            "call_id": call_id if _is_call_id(call_id) else None,
        }
        for name, field in MEMBER_FIELDS.items():
            fields[field] = usable_id(members.get(name)) or fields.get(field)
        origins = {name: origin for name, origin in _ORIGINS.items() if fields[name] is not None}
        return construct_unvalidated(UNSET | fields, origins)


def with_foundrys(context: RequestContext, field: str, value: str) -> RequestContext:
    """`context` with a value that Foundry has given."""
    origins = {**origins_of(context), field: _ORIGINS[field]}
    return construct_unvalidated({**context.__dict__, field: value}, origins, locals_of(context))
