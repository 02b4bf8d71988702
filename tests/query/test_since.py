import time
from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bagtag.query.since import parse_since

NOW = datetime.fromisoformat("2027-03-20T15:00+02:00")


@pytest.fixture(autouse=True, scope="module")
def _two_hours_east():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EET-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("local", "spellings"),
    [
        ("03-20 13:00", ["2h", " 2 Hours ", "2hrs ago", "-2h", "last 2 hours", "120m", timedelta(hours=2)]),
        ("03-20 14:30", ["30 min", "30m", "0.5h", "1800s", "14:30", "today at 14:30"]),
        ("03-20 13:30", ["1h30m", "1 hour and 30 minutes", "1h, 30 min"]),
        ("03-20 14:00", ["an hour ago", "the last hour"]),
        ("03-17 15:00", ["3 days", "3D"]),
        ("03-13 15:00", ["1w", "last week"]),
        ("03-20 00:00", ["today"]),
        ("03-19 00:00", ["Yesterday", "2027-03-19", "2027/3/19", "20270319", date(2027, 3, 19)]),
        (
            "03-19 00:00",
            ["19 March 2027", "Mar 19th, 2027", "19-mar-2027", "19/03/2027", "3/19/2027", "19.3.2027"],
        ),
        ("03-03 00:00", ["3/3/2027"]),
        (
            "03-19 09:05",
            ["yesterday 9:05", "2027-03-19 9:05", "2027-03-19t07:05z", "2027-03-19 07:05:00 UTC"],
        ),
        ("03-19 09:05", ["2027-03-19T08:05+01:00", datetime(2027, 3, 19, 9, 5)]),
    ],
)
def test_spellings_of_one_moment_agree(local, spellings):
    expected = datetime.fromisoformat(f"2027-{local}+02:00")
    assert {text: parse_since(text, NOW) for text in spellings} == dict.fromkeys(spellings, expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("03/02/2027", "is ambiguous"),
        ("1.2.27", "is ambiguous"),
        ("3/2", "is ambiguous"),
        ("2027-02-30", "not a time"),
        ("5", "not a time"),
        ("", "not a time"),
        ("2 fortnights", "not a time"),
        ("2028-01-01", "in the future"),
        ("99999999999 days", "too far"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(text, cause):
    with pytest.raises(ValueError, match=f"'{text}' .*{cause}"):
        parse_since(text, NOW)


@given(st.datetimes(datetime(1971, 1, 2), datetime(2027, 3, 1), timezones=st.just(UTC)))
def test_iso_times_round_trip(moment):
    assert parse_since(moment.isoformat(), NOW) == moment


@given(st.text("0123456789 -/.:dhmyTZ+", max_size=20) | st.text())
def test_any_text_is_a_past_moment_or_a_refusal_that_says_what_to_write(text):
    try:
        assert parse_since(text, NOW) <= NOW
    except ValueError as error:
        assert "; write " in str(error)
