"""The count of what was delivered and lost, what `flush` may claim, and how losses are told."""

import logging
import sys
from contextlib import suppress
from time import monotonic

from bagtag.export.errors import ExportError
from bagtag.guard import logger

_MAX_CAUSES = 20
_REPEAT_SECONDS = 60


class DeliveryCount:
    """What has become of the spans of one sink, or of one of the application's processors."""

    def __init__(self, address: str, *, terse: bool = False) -> None:
        self.delivered = 0
        self.dropped = 0
        """The spans that there was no room for."""
        self.failed = 0
        """The spans that were refused, or could not be sent."""
        self.terse = terse
        """Whether a sink that has never worked logs only the cause, and no total."""
        self._address = address
        self._lost_at_last_flush = 0
        self._lost_and_settled = 0
        self._lost_and_logged = 0
        self._latest_problem = ""
        self._logged_causes: set[str] = set()
        self._logged_at = 0.0

    @property
    def lost(self) -> int:
        return self.dropped + self.failed

    def answer_flush(self) -> bool:
        """What a flush that has emptied the queues may claim.

        It is false if spans were lost since the previous flush, and stays so until a later export succeeds.
        """
        self._lost_at_last_flush = self.lost
        return self.lost == self._lost_and_settled

    def settle(self) -> None:
        """Stop holding the losses that a flush has reported against later flushes."""
        self._lost_and_settled = self._lost_at_last_flush

    def deliver(self, count: int) -> None:
        self.delivered += count
        self.settle()
        # Once a minute at most, say what an outage cost, and let the next one be logged afresh.
        if self._logged_causes and monotonic() > self._logged_at + _REPEAT_SECONDS:
            self.report_losses()
            self._logged_causes.clear()
        if self.lost == self._lost_and_logged:
            self._latest_problem = ""

    def drop(self, problem: str) -> None:
        self.dropped += 1
        self._log_cause(problem, problem, self._address)

    def fail(self, count: int, problem: str | ExportError, address: str | None = None) -> None:
        self.failed += count
        self.note(problem, address)

    def note(self, problem: str | ExportError, address: str | None = None, *, log: bool = True) -> None:
        """Keep a problem as the reason for any loss, and log it unless it has been logged."""
        self._latest_problem = str(problem)
        if log:
            # A server's explanations often differ only by an id, so they do not make a new cause.
            cause = problem.problem if isinstance(problem, ExportError) else problem
            self._log_cause(cause, str(problem), address or self._address)

    def report_losses(self, unsent: int = 0) -> None:
        """Log how many spans were lost, with `unsent` more that are queued and will never be sent."""
        lost = self.lost + unsent
        if lost <= self._lost_and_logged or (self.terse and self.failed and not self.delivered):
            return
        self._lost_and_logged = lost
        reason = self._latest_problem
        if not reason:
            reason = "the queue was full" if self.dropped else "it did not answer in time"
        total = f"{lost:,} of {lost + self.delivered:,} spans were lost: {reason}"
        _tell(self._address, total, on_stderr=not logger.isEnabledFor(logging.WARNING))

    def _log_cause(self, cause: str, text: str, address: str) -> None:
        key = f"{address} {cause}"
        if key not in self._logged_causes and len(self._logged_causes) < _MAX_CAUSES:
            self._logged_causes.add(key)
            self._logged_at = monotonic()
            # By default `logging.config.dictConfig` disables every logger that exists, which few intend.
            _tell(address, text, on_stderr=logger.disabled)


def _tell(address: str, text: str, *, on_stderr: bool) -> None:
    with suppress(Exception):  # A closed stream or a broken handler must not stop the export thread.
        if on_stderr:
            sys.stderr.write(f"bagtag, sending spans to {address}: {text}\n")
            sys.stderr.flush()
        else:
            logger.warning("bagtag, sending spans to %s: %s", address, text)
