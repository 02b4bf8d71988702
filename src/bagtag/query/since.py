"""Reads a point in time as people type it."""

import re
from contextlib import suppress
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
    length = _length(text)
    if length is not None:
        return length
    text = _with_year_first(_with_named_day(text, now), typed)
    moment = _date_with_month_name(text) or _iso_moment(text)
    if moment is None:
        raise ValueError(f"{typed!r} is not a time that bagtag understands; {_HINT}")
    return moment


def _length(text: str) -> timedelta | None:
    """Such as `2h`, `an hour ago`, `last week` or `1 day and 2 hours`."""
    text = re.sub(r"^(-|(the )?(last|past) )| ago$", "", text)
    text = re.sub(r"^(an?|one) ", "1 ", text)
    if text in _UNITS and len(text) > 2:
        text = f"1 {text}"
    if not re.fullmatch(f"(?:{_AMOUNT})+", text):
        return None
    amounts = re.findall(_AMOUNT, text)
    if any(unit not in _UNITS for _, unit in amounts):
        return None
    return sum((float(number) * _UNITS[unit] for number, unit in amounts), timedelta())


def _with_named_day(text: str, now: datetime) -> str:
    """Put the date in place of `today` and the like, and before a time that stands alone."""
    match = re.fullmatch(r"(today|yesterday|tomorrow)(?: (?:at )?(\d\d?:.*))?|(\d\d?:.*)", text)
    if match is None:
        return text
    day = now.date() + timedelta(days={"yesterday": -1, "tomorrow": 1}.get(match[1], 0))
    return f"{day} {match[2] or match[3] or '00:00'}"


def _with_year_first(text: str, typed: str) -> str:
    """Reorder `31/01/2027` and `01/31/2027`, provided that only one of the numbers can be the month."""
    match = re.fullmatch(r"(\d\d?)([-/. ])(\d\d?)(?:\2(\d{4}|\d\d))?( \d\d?:.*)?", text)
    if match is None:
        return text
    month, day = sorted((int(match[1]), int(match[3])))
    year, time_of_day = match[4] or "", match[5] or ""
    if len(year) < 4 or month < day <= 12:
        raise ValueError(f"{typed!r} is ambiguous: the day or the month could be first; write YYYY-MM-DD")
    return f"{year}-{month}-{day}{time_of_day}"


def _date_with_month_name(text: str) -> datetime | None:
    """Such as `31 Jan 2027` or `January 31st, 2027`."""
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b|,", "", text).replace("-", " ")
    for form in _MONTH_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(text, form)
    return None


def _iso_moment(text: str) -> datetime | None:
    """ISO 8601, though it may have other separators, no leading zeros, or a zone written `UTC`."""
    text = re.sub(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)", lambda m: f"{m[1]}-{m[2]:0>2}-{m[3]:0>2}", text)
    text = re.sub(r" (\d):", r" 0\1:", text)
    text = re.sub(r" ?(utc|gmt)$", "z", text)
    with suppress(ValueError):
        return datetime.fromisoformat(text.upper())
    return None
