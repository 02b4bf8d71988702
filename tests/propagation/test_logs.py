import json
import logging

import pytest
import structlog
from opentelemetry import trace

import bagtag
from bagtag.structlog import add_request_context

log = logging.getLogger("app")


@pytest.mark.parametrize(
    "formatter",
    [
        logging.Formatter("%(request_id)s %(user_id)s %(session_id)s %(trace_id)s %(message)s"),
        logging.Formatter("{request_id} {user_id} {session_id} {trace_id} {message}", style="{"),
        logging.Formatter("$request_id $user_id $session_id $trace_id $message", style="$"),
    ],
)
def test_a_format_can_name_the_ids_in_a_request_and_outside_one(spans, caplog, formatter):
    with bagtag.request(request_id="r-1", user_id="u-1"), trace.get_tracer("test").start_as_current_span("a"):
        log.warning("inside")
        trace_id = bagtag.trace_id()
    log.warning("outside")
    assert [*map(formatter.format, caplog.records)] == [f"r-1 u-1 - {trace_id} inside", "- - - - outside"]
    assert not hasattr(caplog.records[1], "user_id")


def test_the_applications_own_fields_defaults_and_errors_stand(bagtag_spans, caplog):
    with bagtag.request(request_id="r-1", user_id="u-1"):
        log.warning("mine", extra={"user_id": "theirs"})
    (record,) = caplog.records
    formatter = logging.Formatter("%(user_id)s %(session_id)s %(trace_id)s", defaults={"session_id": "none"})
    assert formatter.format(record) == "theirs none -"
    with pytest.raises(ValueError, match="misspelt"):
        logging.Formatter("%(misspelt)s").format(record)


def test_an_id_cannot_forge_a_line(bagtag_spans, caplog):
    with bagtag.request(bagtag.extract({"baggage": "user.id=é%0AERROR%1B[2J%E2%80%A8x"})):
        log.warning("ignored")
    with bagtag.request(bagtag.extract({"baggage": "user.id=%C3%A9%0AERROR%1B[2J%E2%80%A8x"})):
        log.warning("escaped")
    assert [vars(record).get("user_id") for record in caplog.records] == [None, r"é\nERROR\x1b[2J\u2028x"]


def test_structlog_events_get_the_ids():
    processors = [add_request_context, structlog.processors.JSONRenderer()]
    logger = structlog.wrap_logger(structlog.ReturnLogger(), processors)
    with bagtag.request(request_id="r-1", user_id="u-1", session_id="s-1"):
        inside = json.loads(logger.info("inside", session_id="mine"))
    assert inside == {"event": "inside", "request_id": "r-1", "user_id": "u-1", "session_id": "mine"}
    assert json.loads(logger.info("outside")) == {"event": "outside"}
