"""Which pause a `resume` means, and whether the caller may have it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bagtag.context.model import RequestContext, tenant_of

MAX_PAUSES = 1000
USED = "This pause was already resumed, or a later turn has replaced it"


class ResumeError(ValueError):
    """`resume` was refused, for the reason in the message. Any pause is still intact."""


@dataclass(frozen=True)
class Interrupt:
    """One thing that a paused run asks."""

    id: str | None
    value: Any
    """What `interrupt()` was given, or the framework's description of a tool call."""
    tool: str | None = None
    """The tool that waits for approval or for its result, if one does."""
    arguments: dict[str, Any] | None = None


@dataclass
class Thread:
    id: str
    owner: tuple[str | None, str | None] = (None, None)
    """Tenant and user. Callers choose thread ids, so two users' threads of one id are kept apart."""
    memory: Any = None
    """What the adapter keeps in memory for this thread."""


@dataclass(eq=False)
class Paused:
    thread: Thread
    context: RequestContext
    native: Any
    """What the adapter needs in order to answer."""
    carrier: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    used: bool = False


class ResumeRequest(NamedTuple):
    """Who calls `resume`, and the keys that they supplied."""

    context: RequestContext
    thread_id: str | None
    request_id: str | None
    carrier: Any
    inbound: bool

    def key(self) -> tuple[str, Callable[[Paused], bool]]:
        """The first key supplied: its description, and its test."""
        user, session = self.context.user_id, self.context.session_id
        if self.thread_id is not None:
            return f"thread {self.thread_id!r}", lambda paused: paused.thread.id == self.thread_id
        if user is not None and session is not None:
            return (
                f"user {user!r} in session {session!r}",
                lambda paused: paused.context.session_id == session and paused.context.user_id == user,
            )
        if self.request_id is not None:
            return f"request {self.request_id!r}", lambda paused: paused.context.request_id == self.request_id
        described = (
            "a call with no deps or context" if self.carrier is None else "this deps or context object"
        )
        return described, lambda paused: paused.carrier is self.carrier

    def may_resume(self, paused: Paused) -> bool:
        user, tenant = self.context.user_id, tenant_of(self.context)
        if tenant is not None and tenant_of(paused.context) not in (None, tenant):
            return False
        return paused.context.user_id in (None, user) or (user is None and not self.inbound)

    def check(self, paused: Paused) -> None:
        if not self.may_resume(paused):
            raise ResumeError("This pause belongs to another user; only they, or a worker, can resume it")


def decision(value: object) -> bool | None:
    """True to approve, False to reject, and `None` if `value` is neither."""
    if isinstance(value, str):
        return {"approve": True, "reject": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


class Pauses:
    """One agent's most recent pauses, one for each thread."""

    def __init__(self) -> None:
        self._waiting: dict[object, Paused] = {}
        self._resuming: set[object] = set()
        self._lock = threading.Lock()

    def replace(self, thread: Thread, paused: Paused | None) -> None:
        """Record how the latest run on `thread` ended."""
        with self._lock:
            if (earlier := self._waiting.pop((thread.owner, thread.id), None)) is not None:
                earlier.used = True
            if paused is not None:
                self._waiting[thread.owner, thread.id] = paused
                if len(self._waiting) > MAX_PAUSES:
                    del self._waiting[next(iter(self._waiting))]

    def find(self, resumer: ResumeRequest) -> Paused | None:
        described, matches = resumer.key()
        with self._lock:
            found = [paused for paused in self._waiting.values() if matches(paused)]
        allowed = [paused for paused in found if resumer.may_resume(paused)]
        if len(allowed) > 1:
            raise ResumeError(
                f"{len(allowed)} runs are paused for {described}; give the thread_id, or use result.resume()"
            )
        return next(iter(allowed or found), None)

    def take(self, paused: Paused) -> None:
        """Use the pause up. Call `release` when its run has ended."""
        key = paused.thread.owner, paused.thread.id
        with self._lock:
            if paused.used or key in self._resuming:
                raise ResumeError(USED)
            paused.used = True
            self._resuming.add(key)
            if self._waiting.get(key) is paused:
                del self._waiting[key]

    def release(self, thread: Thread) -> None:
        self._resuming.discard((thread.owner, thread.id))
