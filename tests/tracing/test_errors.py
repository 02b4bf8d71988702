"""With content off, an error keeps its programmer's words and none of the values in it."""

import enum
import socket

import httpx
import pydantic
import pytest

from bagtag.tracing import errors
from bagtag.tracing.policy import Policy

OFF = Policy(capture=False)


def f_string(value):
    raise LookupError(f"no order for {value!r}, sorry")


def percent(value):
    template = "no order for %s (100%% sure)"
    raise LookupError(template % value)


def formatted(value):
    raise LookupError("no order for {who} today".format(who=value))  # noqa: UP032


def constant(value):
    raise RuntimeError("the database is down")


def key(value):
    raise KeyError(f"unknown region {value}")


def short_constants(value):
    raise ValueError(" ".join([{"a": value, "agnos": value}["a"], value]))


def literal_argument(value):
    int("my diagnosis is private")


def own_strerror(value):
    raise OSError(5, value)


def refused(value):
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(429)))
    client.get("http://127.0.0.1/search", params={"q": value}).raise_for_status()


def broken(value):
    raise type("Odd", (Exception,), {"__str__": lambda self: 1 / 0})


def caught(function, value="my diagnosis is private"):
    try:
        function(value)
    except Exception as error:
        return error


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (f_string, "no order for …, sorry"),
        (percent, "no order for … (100% sure)"),
        (formatted, "no order for … today"),
        (constant, "the database is down"),
        (key, "unknown region …"),
        (short_constants, "…"),
        (literal_argument, "…"),
        (int, "…"),
        ({}.__getitem__, "…"),
        (enum.Enum("Kind", "a"), "… is not a valid …"),
        (open, "[Errno 2] No such file or directory: …"),
        (own_strerror, "[Errno 5] …"),
        (broken, "…"),
        (
            lambda value: pydantic.TypeAdapter(dict[str, int]).validate_python({value: "x"}),
            "… is invalid: int_parsing",
        ),
    ],
)
def test_only_constant_words_are_kept(function, message):
    description = errors.describe(caught(function), OFF)
    assert description.event["exception.message"] == message
    assert "diagnosis" not in repr(description)
    assert description.withheld is ("…" in message)


def test_an_http_status_and_a_system_error_are_kept():
    message = errors.describe(caught(refused), OFF).status
    assert message.startswith("HTTPStatusError: status 429: ")
    assert "diagnosis" not in message
    with socket.socket() as unused, socket.socket() as client:
        unused.bind(("127.0.0.1", 0))
        error = caught(client.connect, unused.getsockname())
    assert errors.describe(error, OFF).event["exception.message"] == str(error)


@pytest.mark.parametrize("capture", [False, True])
def test_a_hidden_cause_is_never_recorded(capture):
    def hiding(value):
        try:
            f_string(value)
        except LookupError:
            raise RuntimeError("not found") from None

    assert "LookupError" not in repr(errors.describe(caught(hiding), Policy(capture)))


def test_each_cause_is_masked_whole_and_then_cut():
    def wrapping(value):
        raise RuntimeError("x" * 5000 + value) from caught(f_string, value)

    policy = Policy(True, (lambda text: text.replace("private", "[hidden]"),))
    event = errors.describe(caught(wrapping), policy).event
    assert event["exception.stacktrace"].count("my diagnosis is [hidden]") == 2
    assert len(event["exception.message"].encode()) <= 1024


def test_a_group_of_any_depth_has_an_outcome():
    error = KeyError()
    for _ in range(2000):
        error = ExceptionGroup("nested", [error])
    assert errors.outcome_of(error) == "failed"
