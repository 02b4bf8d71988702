"""What an OTLP server's reply says, whichever protocol carried it."""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from bagtag.export.errors import Advice, ExportError
from bagtag.guard import warn_once

_MAX_EXPLANATION = 300
_SHORTEST_SECRET = 4
_SCHEMES = ("basic", "bearer")


def check_response(body: bytes, advice: Advice, secrets: Iterable[str]) -> None:
    """Raise if an `ExportTraceServiceResponse` says that spans were rejected."""
    try:
        partial = ExportTraceServiceResponse.FromString(body).partial_success
    except DecodeError:
        raise ExportError(f"its answer is not OTLP; check {advice.address}") from None
    check_partial_success(partial.rejected_spans, partial.error_message, secrets)


def check_partial_success(rejected: int, message: str, secrets: Iterable[str]) -> None:
    if rejected > 0:
        explanation = safe_to_print(message, secrets)
        raise ExportError("it rejected part of a batch", rejected=rejected, explanation=explanation)
    if message:
        warn_once('The server took bagtag\'s spans, and said: "%s"', safe_to_print(message, secrets))


def safe_to_print(text: str, secrets: Iterable[str]) -> str:
    """A server's words as one short line, without the credentials that servers like to quote."""
    text = text[: _MAX_EXPLANATION * 50]
    for secret in sorted(_spellings(secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    if len(line) > _MAX_EXPLANATION:
        return line[:_MAX_EXPLANATION] + "…"
    return line


def _spellings(secrets: Iterable[str]) -> set[str]:
    """Each word of the secrets, and the user and password inside Basic credentials."""
    words = set()
    for secret in secrets:
        words.update(re.split(r"[\s&=]+|%20", secret))
        if secret.lower().startswith("basic "):
            with suppress(ValueError):
                words.update(base64.b64decode(secret[6:] + "==").decode().split(":"))
    return {word for word in words if len(word) >= _SHORTEST_SECRET and word.lower() not in _SCHEMES}
