"""What Azure AI Foundry tells a hosted agent about each request."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from bagtag.context.model import CALL_ID_HEADER, UNSET, RequestContext, construct_unvalidated
from bagtag.context.origins import Origin
from bagtag.context.values import usable_id

USER_HEADER = "x-agent-user-id"
HEADERS = (USER_HEADER, CALL_ID_HEADER)

_ORIGINS = {"user_id": Origin.FOUNDRY, "session_id": Origin.CALLER}
_is_call_id = re.compile(r"[ -~]{1,4096}").fullmatch


@dataclass(frozen=True)
class Foundry:
    """The platform in front of this process. It sets its headers itself, so they are believed."""

    session_id: str | None
    """Foundry starts a process for each session."""

    def context_in(self, headers: Mapping[str, str]) -> RequestContext:
        call_id = headers.get(CALL_ID_HEADER, "").strip()
        fields = {
            "user_id": usable_id(headers.get(USER_HEADER)),
            "session_id": usable_id(self.session_id),
            "call_id": call_id if _is_call_id(call_id) else None,
        }
        origins = {name: origin for name, origin in _ORIGINS.items() if fields[name] is not None}
        return construct_unvalidated(UNSET | fields, origins)
