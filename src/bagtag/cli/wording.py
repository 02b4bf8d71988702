"""Words and numbers as the terminal and the page both show them."""

from datetime import datetime, timedelta, tzinfo

from bagtag import names
from bagtag.query import Span, Story, Summary
from bagtag.query.matching import as_text
from bagtag.query.story import MAX_REQUESTS

_MARKS = {"completed": "✓", "failed": "✗", "interrupted": "‖", "resumed": "→", "cancelled": "–"}  # noqa: RUF001


def printable(text: str) -> str:
    """One line in which control characters, terminal escapes among them, are spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def duration(length: timedelta) -> str:
    seconds = length.total_seconds()
    if seconds < 0.00995:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.2f} s" if seconds < 9.995 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d {hours}h" if days else f"{hours}h {minutes}m" if hours else f"{minutes}m {rest}s"


def moment(time: datetime, zone: tzinfo | None = None) -> str:
    """In the given zone, or else the local one, which it names."""
    return f"{time.astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def outcome(word: str) -> str:
    return f"{_MARKS.get(word, '?')} {word}"


def tokens(used_in: int, used_out: int) -> str:
    return f"{used_in:,} in, {used_out:,} out"


def _who(use: Summary) -> str:
    tenant = use.metadata.get("tenant")
    return (use.user_id or "anonymous") + ("" if tenant is None else f" ({tenant})")


def service(span: Span) -> str | None:
    """The span's service, unless it has only the name that OpenTelemetry gives by default."""
    return None if (span.service or "").startswith("unknown_service") else span.service


def _some(items: list[str], most: int = 6) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def facts(story: Story, zone: tzinfo | None = None) -> dict[str, str]:
    """What to say above the waterfall, the most wanted first."""
    summary = story.summary
    # One user's session and labels must not stand over spans that are another's.
    shared = story.shared_ids.get(story.request_id)
    users = dict.fromkeys(span.text(names.USER_ID) for span in story.spans)
    others = [user for user in users if user not in (None, summary.user_id) and user]
    requests = [name for name in dict.fromkeys(span.request_id for span in story.spans) if name]
    traces = len({span.trace_id for span in story.spans})
    whole = summary.end - summary.start
    idle = whole - summary.duration
    used = summary.input_tokens + summary.output_tokens
    found = {
        "user": _some([_who(use) for use in shared])
        if shared
        else (summary.user_id or "anonymous") + (f", with {_some(others)}" if others else ""),
        "session": not shared and summary.session_id,
        "time": duration(summary.duration)
        + (
            f" of work over {duration(whole)}"
            if idle > max(summary.duration / 10, timedelta(seconds=0.1))
            else ""
        ),
        "tokens": used and f"{used:,} ({tokens(summary.input_tokens, summary.output_tokens)})",
        "error": summary.error and " ".join(summary.error.split()),
        "started": moment(summary.start, zone),
        "tags": not shared and ", ".join(summary.tags),
        "metadata": not shared and ", ".join(f"{k}={as_text(v)}" for k, v in summary.metadata.items()),
        "related": _some([name for name in requests if name != story.request_id]),
        "services": _some(list(filter(None, dict.fromkeys(map(service, story.spans))))),
        "spans": f"{len(story.spans):,} in "
        + (f"trace {story.spans[0].trace_id}" if traces == 1 else f"{traces:,} traces"),
    }
    return {name: printable(text) for name, text in found.items() if text}


def warnings(story: Story) -> list[str]:
    found = [
        f"Unrelated users have used the id {request_id}: {_some([_who(use) for use in uses])}."
        " Their spans are all here, and the totals cover them all."
        for request_id, uses in story.shared_ids.items()
    ]
    if story.truncated:
        found.append(f"Only the {MAX_REQUESTS} most closely related requests are here.")
    if story.summary.outcome == "unfinished":
        found.append("A run's span has not arrived: it is still going, or its process was killed.")
    return [printable(warning) for warning in found]
