"""Reads a point in time as people type it."""

import re
from datetime import UTC, date, datetime, time, timedelta

_UNITS = {
    word: timedelta(seconds=seconds)
    for seconds, words in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        7 * 86400: "w wk wks week weeks",
        30 * 86400: "mo month months",
        365 * 86400: "y yr yrs year years",
    }.items()
    for word in words.split()
}
_AMOUNT = r"(\d+(?:\.\d+)?) ?([a-z]+)(?:,? and |,? ?)"
_MONTH_FORMATS = [form.replace("%b", month) for form in ("%d %b %Y", "%b %d %Y") for month in ("%b", "%B")]
_HINT = "write a length of time such as 2h or 3 days, today, yesterday, or a date such as 2027-01-31 14:00"


def parse_since(value: str | datetime | date | timedelta, now: datetime | None = None) -> datetime:
    """A moment in the past, in UTC. Raises `ValueError`, naming the cause."""
    now = now or datetime.now().astimezone()
    moment = parse_until(value, now)
    if moment > now:
        raise ValueError(f"{str(value)!r} is in the future; {_HINT}")
    return moment


def parse_until(value: str | datetime | date | timedelta, now: datetime | None = None) -> datetime:
    """Any moment, in UTC. A date stands for its start, and a date or time with no zone is local."""
    now = now or datetime.now().astimezone()
    try:
        moment = _parse(value, now) if isinstance(value, str) else value
        if isinstance(moment, timedelta):
            moment = now - abs(moment)
        elif not isinstance(moment, datetime):
            moment = datetime.combine(moment, time())
        return moment.astimezone(UTC) if moment.year > 1970 else datetime.fromtimestamp(0, UTC)
    except OverflowError:
        raise ValueError(f"{value!r} is too far from now; {_HINT}") from None


def _parse(typed: str, now: datetime) -> datetime | date | timedelta:
    text = " ".join(typed.lower().split())
    if text == "now":
        return now
    if match := re.fullmatch(r"(today|yesterday|tomorrow)(?: (?:at )?(\d\d?:.*))?|(\d\d?:.*)", text):
        day = now.date() + timedelta(days={"yesterday": -1, "tomorrow": 1}.get(match[1], 0))
        text = f"{day} {match[2] or match[3] or '00:00'}"

    length = re.sub(r"^(-|(the )?(last|past) )| ago$", "", text)
    length = "1 " + length if length in _UNITS and len(length) > 2 else re.sub(r"^(an?|one) ", "1 ", length)
    if re.fullmatch(f"(?:{_AMOUNT})+", length):
        amounts = re.findall(_AMOUNT, length)
        if all(unit in _UNITS for _, unit in amounts):
            return sum((float(number) * _UNITS[unit] for number, unit in amounts), timedelta())

    if match := re.fullmatch(r"(\d\d?)([-/. ])(\d\d?)(?:\2(\d{4}|\d\d))?( \d\d?:.*)?", text):
        a, b, year = int(match[1]), int(match[3]), match[4] or ""
        if len(year) < 4 or (a != b and max(a, b) <= 12):
            raise ValueError(f"{typed!r} is ambiguous: the day or the month could be first; write YYYY-MM-DD")
        text = f"{year}-{min(a, b)}-{max(a, b)}{match[5] or ''}"

    for form in _MONTH_FORMATS:
        try:
            return datetime.strptime(re.sub(r"(?<=\d)(st|nd|rd|th)\b|,", "", text).replace("-", " "), form)
        except ValueError:
            continue

    text = re.sub(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)", lambda m: f"{m[1]}-{m[2]:0>2}-{m[3]:0>2}", text)
    text = re.sub(r" (\d):", r" 0\1:", re.sub(r" ?(utc|gmt)$", "z", text))
    try:
        return datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError(f"{typed!r} is not a time that bagtag understands; {_HINT}") from None
