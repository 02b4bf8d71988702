"""What readers of HTTP back ends share: an address, patience with rate limits, and failures in one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from time import sleep
from typing import Any

import httpx

from bagtag.guard import logger
from bagtag.query.model import BackendError

TIMEOUT_SECONDS = 20.0
WINDOW = timedelta(days=90)
"""How far back a lookup goes. These back ends need a bound."""

_ATTEMPTS = 3
_BRIEF_WAIT_SECONDS = 3
_LONGEST_WAIT_SECONDS = 60
_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class RefusedError(BackendError):
    """The back end answered with a status other than success."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Remote(httpx.Client):
    """An HTTP client that raises `BackendError`. No message quotes a reply or credentials.

    `setting` names where `url` came from, and `denied` says what to do about a 401 or 403.
    """

    def __init__(self, product: str, url: str, *, setting: str, example: str, denied: str) -> None:
        try:
            parts = httpx.URL(url)
        except httpx.InvalidURL:
            parts = httpx.URL()
        if parts.scheme not in ("http", "https") or not parts.host:
            raise BackendError(
                f"{setting} is not an http:// or https:// address; write one such as {example}"
            )
        self.address = str(parts.copy_with(userinfo=b"", query=None, fragment=None)).rstrip("/")
        self.name = f"{product} at {self.address}"
        self.start = datetime.now(UTC) - WINDOW
        self._denied = denied
        self._check_address = f"check that {setting} is its base address, such as {example}"
        self._answered = False
        auth = (parts.username, parts.password) if parts.userinfo else None
        super().__init__(base_url=self.address, auth=auth, timeout=TIMEOUT_SECONDS)

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        for attempts_left in reversed(range(_ATTEMPTS)):
            response = self._send_once(request, options)
            if response.status_code != 429 or not attempts_left:
                break
            asked = response.headers.get("retry-after", "")
            seconds = int(asked) if asked.isdecimal() else 1
            # A long wait is worth it only to save the answers that have come already.
            if seconds > (_LONGEST_WAIT_SECONDS if self._answered else _BRIEF_WAIT_SECONDS):
                break
            if seconds > _BRIEF_WAIT_SECONDS:
                logger.warning("%s limits the rate of requests; waiting %d s", self.name, seconds)
            sleep(seconds)
        if not response.is_success:
            status = response.status_code
            raise RefusedError(f"{self.name} answered {status}: {self._advice(status)}", status)
        self._answered = True
        return response

    def _send_once(self, request: httpx.Request, options: dict[str, Any]) -> httpx.Response:
        try:
            return super().send(request, **options)
        except httpx.TimeoutException:
            raise BackendError(f"{self.name} did not answer within {TIMEOUT_SECONDS:g} s") from None
        except httpx.ConnectError as error:
            raise BackendError(f"Cannot reach {self.name}: {error}") from None
        except httpx.HTTPError:
            raise BackendError(f"{self.name} broke off its answer; {self._check_address}") from None

    def _advice(self, status: int) -> str:
        if status in (401, 403):
            return self._denied
        if status == 429:
            return "it limits the rate of requests; try again later"
        if status == 422:
            return "the search is too much for it; try again later"
        return "it has a fault; try again later" if status >= 500 else self._check_address

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A block that takes replies apart, in which one of the wrong shape is the back end's fault."""
        try:
            yield
        except _WRONG_SHAPE as error:
            raise BackendError(
                f"{self.name} sent a reply that makes no sense; {self._check_address}"
            ) from error

    def narrow(self, days: int) -> None:
        self.start = datetime.now(UTC) - timedelta(days=days)
        logger.warning("%s finds the search too wide; trying only the last %d days", self.name, days)

    def gave_up(self, count: int, things: str) -> None:
        """Say that a search stopped before the back end ran out."""
        logger.warning("Searched only the newest %d %s in %s; narrow the search", count, things, self.name)
