"""Which pause a `resume` means, and whether the caller may have it."""

from collections.abc import Callable
from typing import NamedTuple

from bagtag.compat.forks import new_lock
from bagtag.context.model import RequestContext, proven_user
from bagtag.context.provenance import may_resume
from bagtag.integrations.frameworks.adapter import Paused, Thread
from bagtag.integrations.frameworks.adapter import ResumeError as ResumeError

MAX_PAUSES = 1000
USED = "This pause was already resumed, or a later turn has replaced it"


class ResumeRequest(NamedTuple):
    """Who calls `resume`, and the keys that they supplied."""

    context: RequestContext
    thread_id: str | None
    request_id: str | None
    carrier: object
    inbound: bool

    def key(self) -> tuple[str, Callable[[Paused], bool]]:
        """The first key supplied: its description, and its test."""
        user, session = proven_user(self.context), self.context.session_id
        if self.thread_id is not None:
            return f"thread {self.thread_id!r}", lambda paused: paused.thread.id == self.thread_id
        if user is not None and session is not None:
            return (
                f"user {user!r} in session {session!r}",
                lambda paused: paused.context.session_id == session and proven_user(paused.context) == user,
            )
        if self.request_id is not None:
            return f"request {self.request_id!r}", lambda paused: paused.context.request_id == self.request_id
        if self.carrier is None:
            return "a call with no deps or context", lambda paused: paused.carrier is None
        return "this deps or context object", lambda paused: paused.carrier is self.carrier

    def may_resume(self, paused: Paused) -> bool:
        return may_resume(self.context, paused.context, inbound=self.inbound)

    def check(self, paused: Paused) -> None:
        if not self.may_resume(paused):
            raise ResumeError("This pause belongs to another user; only they, or a worker, can resume it")


class Pauses:
    """One agent's most recent pauses, one for each thread."""

    def __init__(self) -> None:
        self._waiting: dict[object, Paused] = {}
        self._resuming: set[object] = set()
        self._lock = new_lock()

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
