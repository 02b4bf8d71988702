"""Words and numbers as the terminal and the page both show them."""

import unicodedata
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta, tzinfo

from bagtag import names
from bagtag.analysis.calls import Billed
from bagtag.analysis.prices import Prices
from bagtag.analysis.spans import as_text
from bagtag.query import Feedback, Session, Span, Story, Summary
from bagtag.query.sessions import MAX_SESSION_REQUESTS
from bagtag.query.story import MAX_REQUESTS

_MARKS = {"completed": "✓", "failed": "✗", "interrupted": "‖", "resumed": "→", "cancelled": "–"}  # noqa: RUF001
_JOINERS = "\u200c\u200d"
"""Persian, Indian scripts and emoji need these."""
_HOW_TO_RECORD = (
    "bagtag.setup(capture_content=True), or OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true"
)


def printable(text: str) -> str:
    """One line in which control characters, terminal escapes among them, are spelled out."""
    if text.isprintable():
        return text
    return "".join(c if _is_harmless(c) else c.encode("unicode_escape").decode() for c in text)


def _is_harmless(character: str) -> bool:
    return character.isprintable() or character in _JOINERS or unicodedata.category(character) == "Zs"


def paragraphs(text: str) -> str:
    """As `printable`, but line breaks are kept."""
    lines = text.replace("\r\n", "\n").strip("\n").expandtabs(4).split("\n")
    return "\n".join(map(printable, lines))


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most] + "…"


def some(items: Sequence[str], most: int = 6) -> str:
    listed = ", ".join(items[:most])
    return listed if len(items) <= most else f"{listed} and {len(items) - most:,} more"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(length: timedelta) -> str:
    seconds = length.total_seconds()
    if seconds < 0.00995:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.995:
        return f"{seconds:.2f} s"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}h {minutes}m" if hours else f"{minutes}m {rest}s"


def moment(time: datetime, zone: tzinfo | None = None) -> str:
    """In the given zone, or else the local one, which it names."""
    return f"{time.astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"


def decimals_for(amount: float) -> int:
    if amount >= 1:
        return 2
    return 4 if amount >= 0.001 or amount == 0 else 6


def dollars(amount: float, decimals: int | None = None) -> str:
    """An amount that is too small to show is never shown as nothing."""
    decimals = decimals or decimals_for(amount)
    smallest = 10.0**-decimals
    return f"<${smallest:.{decimals}f}" if 0 < amount < smallest / 2 else f"${amount:,.{decimals}f}"


def outcome(word: str, http_status: int | None = None) -> str:
    marked = f"{_MARKS.get(word, '?')} {word}"
    return f"{marked} ({http_status})" if http_status else marked


def tokens(used_in: int, used_out: int) -> str:
    return f"{used_in:,} in, {used_out:,} out"


def rating(feedback: Feedback) -> str:
    return f"{feedback.name}={as_text(feedback.value)}"


def service(span: Span) -> str | None:
    """The span's service, unless it has only the name that OpenTelemetry gives by default."""
    return None if (span.service or "").startswith("unknown_service") else span.service


def facts(story: Story, zone: tzinfo | None = None) -> dict[str, str]:
    """What to say above a request, the most wanted first."""
    summary = story.summary
    requests = _distinct(span.request_id for span in story.spans)
    traces = _distinct(span.trace_id for span in story.spans)
    found = {
        "user": _users([summary.user_id or "anonymous"], story.spans),
        "session": summary.session_id,
        "time": _time(summary.duration, summary.end - summary.start),
        "tokens": _tokens([summary]),
        "cost": _cost(summary.billed),
        "error": summary.error and " ".join(summary.error.split()),
        "feedback": "; ".join(map(rating_with_comment, summary.feedback)),
        "started": moment(summary.start, zone),
        "tags": ", ".join(summary.tags),
        "metadata": ", ".join(f"{key}={as_text(value)}" for key, value in summary.metadata.items()),
        "related": some([name for name in requests if name != story.request_id]),
        "services": some(_distinct(map(service, story.spans))),
        "spans": f"{len(story.spans):,} in "
        + (f"trace {traces[0]}" if len(traces) == 1 else f"{len(traces):,} traces"),
    }
    if shared := story.shared_ids.get(story.request_id):
        # One user's session and labels must not stand over spans that are another's.
        found |= {
            "user": some([_who(use) for use in shared]),
            "session": None,
            "tags": None,
            "metadata": None,
        }
    return {name: printable(text) for name, text in found.items() if text}


def session_facts(session: Session, zone: tzinfo | None = None) -> dict[str, str]:
    summaries = [story.summary for story in session.stories]
    failed = sum(summary.outcome == "failed" for summary in summaries)
    worked = sum((summary.duration for summary in summaries), timedelta())
    askers = _distinct(summary.user_id for summary in summaries) or ["anonymous"]
    found = {
        "user": _users(askers, [span for story in session.stories for span in story.spans]),
        "requests": f"{len(summaries):,}" + (f", {failed:,} failed" if failed else ""),
        "time": _time(worked, max(summary.end for summary in summaries) - summaries[0].start),
        "tokens": _tokens(summaries),
        "cost": _cost([entry for summary in summaries for entry in summary.billed]),
        "started": moment(summaries[0].start, zone),
    }
    return {name: printable(text) for name, text in found.items() if text}


def in_brief(story: Story, zone: tzinfo | None = None) -> str:
    """When a request of a session ran, for how long and at what cost."""
    summary = story.summary
    cost = summary.cost
    parts = [f"{summary.start.astimezone(zone):%b %d %H:%M:%S}", duration(summary.duration)]
    if cost is not None:
        parts.append(dollars(cost))
    return "  ".join(parts)


def warnings(found: Story | Session) -> list[str]:
    said = _story_warnings(found) if isinstance(found, Story) else _session_warnings(found)
    return [printable(warning) for warning in said]


def _story_warnings(story: Story) -> list[str]:
    said = []
    for request_id, uses in story.shared_ids.items():
        counted = _who(story.summary) if request_id == story.request_id else "the first user"
        said.append(
            f"Unrelated users have used the id {request_id}: {some([_who(use) for use in uses])}."
            f" Their spans are all here, but the outcome and the totals are only for {counted}."
        )
    if story.truncated:
        said.append(f"Only the {MAX_REQUESTS} most closely related requests are here.")
    if story.summary.outcome == "unfinished":
        said.append("A run's span has not arrived: it is still going, or its process was killed.")
    return said


def _session_warnings(session: Session) -> list[str]:
    said = []
    askers = _distinct(_who(story.summary) for story in session.stories if story.summary.user_id)
    if len(askers) > 1:
        said.append(f"Several users have used this session id: {some(askers)}.")
    if session.truncated:
        said.append(f"Only the latest {MAX_SESSION_REQUESTS:,} requests are here.")
    return said


def hints(stories: Sequence[Story], *, wants_content: bool) -> list[str]:
    """How to see what was not recorded."""
    present = {name for story in stories for span in story.spans for name in span.attributes}
    has_content = not present.isdisjoint((names.INPUT_MESSAGES, names.OUTPUT_MESSAGES, names.TOOL_ARGUMENTS))
    if names.ERROR_WITHHELD in present:
        return [f"In errors, … stands for a value that was not recorded. To record values: {_HOW_TO_RECORD}."]
    if wants_content and not has_content:
        return [f"What was said was not recorded. To record it: {_HOW_TO_RECORD}."]
    return []


def _distinct(items: Iterable[str | None]) -> list[str]:
    return [item for item in dict.fromkeys(items) if item]


def _who(use: Summary) -> str:
    user, tenant = use.user_id or "anonymous", use.metadata.get("tenant")
    return user if tenant is None else f"{user} ({tenant})"


def _users(askers: list[str], spans: Iterable[Span]) -> str:
    others = [user for user in _distinct(span.text(names.USER_ID) for span in spans) if user not in askers]
    return f"{some(askers)}, with {some(others)}" if others else some(askers)


def _time(worked: timedelta, whole: timedelta) -> str:
    if whole - worked > max(worked / 10, timedelta(seconds=0.1)):
        return f"{duration(worked)} of work over {duration(whole)}"
    return duration(worked)


def _tokens(summaries: Sequence[Summary]) -> str | None:
    used_in = sum(summary.input_tokens for summary in summaries)
    used_out = sum(summary.output_tokens for summary in summaries)
    return f"{used_in + used_out:,} ({tokens(used_in, used_out)})" if used_in or used_out else None


def _cost(bill: Sequence[Billed]) -> str | None:
    prices = Prices()
    amount, unpriced_calls = prices.total(bill)
    unpriced = _distinct(kind.model for kind, _, _ in bill if kind and prices.rates(kind) is None)
    if amount is None:
        return f"no price for {some(unpriced)}" if unpriced else None
    if not unpriced_calls:
        return dollars(amount)
    models = f" ({some(unpriced)})" if unpriced else ""
    return f"{dollars(amount)}, and {count(unpriced_calls, 'call')} with no price{models}"


def rating_with_comment(feedback: Feedback) -> str:
    if feedback.comment is None:
        return rating(feedback)
    return f'{rating(feedback)} "{" ".join(feedback.comment.split())}"'
