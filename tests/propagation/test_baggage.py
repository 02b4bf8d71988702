import json
import re
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import baggage, trace
from opentelemetry import context as otel

import bagtag
from bagtag import RequestContext
from bagtag.context.masking import is_secret
from bagtag.context.model import construct_unvalidated, origins_of
from bagtag.context.origins import Origin
from bagtag.propagation import baggage as codec
from tests.support.echo import members

TOKEN = r"[\w!#$%&'*+.^`|~-]+"
OCTETS = r"[\x21\x23-\x2b\x2d-\x3a\x3c-\x5b\x5d-\x7e]*"
GRAMMAR = re.compile(rf"{TOKEN}={OCTETS}(,{TOKEN}={OCTETS})*", re.ASCII)

text = st.text(st.characters(codec="utf-8"), max_size=12)
keys = text.filter(lambda key: not is_secret(key))
lookalikes = st.sampled_from(["1", "true", "null ", '"a"', "[1]", " a", "", "1e999", "NaN", "a\n", "-"])
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | text | lookalikes
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=3)
contexts = st.builds(
    RequestContext,
    request_id=text.filter(lambda value: value.isprintable() and value.strip()),
    **dict.fromkeys(("user_id", "session_id", "thread_id", "agent_id", "framework", "parent_id"), text),
    tags=st.lists(text, max_size=3),
    metadata=st.dictionaries(keys, values, max_size=4),
)


def header_of(context):
    return codec.write(codec.members_of(context))


def as_json(context):
    """Unlike `==`, this tells 1 from 1.0 and True."""
    return json.dumps(context.model_dump(exclude={"created_at"}), sort_keys=True)


@given(contexts)
def test_a_context_survives_the_round_trip(context):
    header = header_of(context)
    assert GRAMMAR.fullmatch(header)
    assert as_json(bagtag.extract({"baggage": header})) == as_json(context)


@given(contexts)
def test_a_context_survives_a_peer_that_escapes_as_little_as_it_may(context):
    rewritten = (
        f"{name} = {quote(value, '!#$&()*+/:<=>?@[]^`{|}')};hops=1"
        for name, value in members(header_of(context)).items()
    )
    assert as_json(bagtag.extract({"baggage": " , ".join(rewritten)})) == as_json(context)


@pytest.mark.parametrize("odd", ["a b", "a+b", "a,b;c", "a=b", "100%", "%20", "Ünï 用户 пользователь"])
def test_odd_ids_survive(spans, odd):
    with bagtag.request(request_id=odd, user_id=odd, session_id=odd, tags=odd, metadata={odd: odd}) as sent:
        headers = bagtag.inject()
    assert members(headers["baggage"])["user.id"] == odd
    assert as_json(bagtag.extract(headers)) == as_json(sent)


pieces = st.sampled_from(
    [*'=,; \t%[]{}"\\\r\n\0é', "%FF", "%00", "%5B", "1e999", "user.id", "bagtag.tags", "bagtag.metadata."]
)


@given(st.lists(pieces | st.text(max_size=3)).map("".join))
def test_any_header_gives_a_valid_context_and_is_safe_to_pass_on(header):
    context = bagtag.extract({"baggage": header})
    assert RequestContext.model_validate_json(context.model_dump_json()) == context
    written = codec.write(codec.parse(header))
    assert written.isascii() and written.isprintable()


SPECIFICATION = {"userId": "alice", "serverNode": "DF 28", "isProduction": "false"}


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("userId=alice,serverNode=DF%2028,isProduction=false", SPECIFICATION),
        ("userId=Am%C3%A9lie,serverNode=DF%2028,isProduction=false", SPECIFICATION | {"userId": "Amélie"}),
        ("userId =   alice,serverNode = DF%2028, isProduction = false", SPECIFICATION),
        (
            "key1=value1;property1;property2, key2 = value2, key3=value3; propertyKey=propertyValue",
            {"key1": "value1", "key2": "value2", "key3": "value3"},
        ),
    ],
)
def test_the_specifications_examples_are_read_and_passed_on_unchanged(header, expected):
    parsed = codec.parse(header)
    assert parsed == expected
    assert codec.write(parsed) == header.replace(", ", ",")


def test_the_specifications_example_is_written_as_it_is_printed():
    assert codec.write(SPECIFICATION) == "userId=alice,serverNode=DF%2028,isProduction=false"


def test_bytes_that_are_not_utf8_become_the_replacement_character():
    assert codec.parse("a=%80,b=x=y+z") == {"a": "\ufffd", "b": "x=y+z"}


def test_a_bad_member_costs_only_itself():
    header = f"=,no value,a b=1,session.id={'x' * 201},big={'x' * 5000},user.id=u-1,é=1,,"
    context = bagtag.extract({"baggage": header})
    assert (context.user_id, context.session_id) == ("u-1", None)


def test_an_oversized_header_never_yields_half_a_member():
    header = f"a={'x' * 4087},b={'x' * 4087},user.id=u-123456789"
    assert set(codec.parse(header + ",c=1" * 10**6)) == {"a", "b"}


def test_what_does_not_fit_is_left_out_in_order_and_logged_once(caplog):
    context = RequestContext(
        request_id="r-1",
        user_id="u-1",
        tags=[f"{n:03}{'t' * 100}" for n in range(100)],
        metadata={"huge": "x" * 5000, **{f"k{n}": "v" * 100 for n in range(200)}, "tenant": "acme"},
    )
    header = header_of(context)
    assert len(f"baggage: {header}\r\n") <= 8190
    assert max(map(len, header.split(","))) <= 4096
    arrived = bagtag.extract({"baggage": header})
    assert (arrived.request_id, arrived.user_id, arrived.metadata["tenant"]) == ("r-1", "u-1", "acme")
    assert arrived.tags == context.tags[:36]
    assert "k0" in arrived.metadata and not {"huge", "k199"} & arrived.metadata.keys()
    assert len(caplog.records) == 1


def test_there_are_at_most_64_members():
    assert len(members(header_of(RequestContext(request_id="r", metadata=dict.fromkeys(range(99), 1))))) == 64


def test_secrets_and_the_call_id_never_travel():
    context = RequestContext(call_id="hidden", metadata={"api_key": "hidden", "db": {"password": "hidden"}})
    assert members(header_of(context)) == {"bagtag.metadata.db": "{}"}


def test_what_a_run_inferred_about_itself_does_not_travel():
    fields = RequestContext(request_id="r", agent_id="a", framework="f", thread_id="t").__dict__
    inferred = dict.fromkeys(("agent_id", "framework", "thread_id"), Origin.INFERRED)
    assert header_of(construct_unvalidated(fields, inferred)) == "bagtag.request_id=r"


def test_a_session_from_a_header_is_marked():
    assert origins_of(bagtag.extract({"baggage": "session.id=s-1"})) == {"session_id": Origin.CALLER}


@pytest.mark.parametrize(
    "headers",
    [
        {"Baggage": "user.id=u-1,session.id=s-1"},
        {b"baggage": b"user.id=u-1,session.id=s-1", 7: None},
        {"baggage": ["user.id=u-1", "session.id=s-1"]},
        [("baggage", b"user.id=u-1"), ("other", None), ("BAGGAGE", b"session.id=s-1")],
    ],
)
def test_extract_takes_headers_as_libraries_hold_them(headers):
    context = bagtag.extract(headers)
    assert (context.user_id, context.session_id) == ("u-1", "s-1")


@pytest.mark.parametrize("headers", [None, {}, {"baggage": "%%%"}])
def test_extracting_nothing_starts_a_new_request(headers):
    assert bagtag.extract(headers) == RequestContext.EMPTY and not bagtag.extract(headers)
    with bagtag.request(bagtag.extract(headers)) as context:
        assert context.request_id and context.user_id is None


def test_a_request_from_extracted_headers_continues_the_trace(spans):
    tracer = trace.get_tracer("test")
    token = otel.attach(baggage.set_baggage("theirs", "a b"))
    with bagtag.request(user_id="u-1", tags="first") as sent, tracer.start_as_current_span("send") as sender:
        headers = bagtag.inject({})
    otel.detach(token)

    with bagtag.request(bagtag.extract(headers), tags="second"), tracer.start_as_current_span("work") as span:
        assert span.get_span_context().trace_id == sender.get_span_context().trace_id
        assert baggage.get_all() == {"theirs": "a b", "bagtag.request_id": sent.request_id}
        assert bagtag.extract(bagtag.inject()).tags == ("first", "second")
    for span in spans.named("work"):
        assert span.parent.span_id == sender.get_span_context().span_id
        assert span.attributes["bagtag.tags"] == ("first", "second")
    assert trace.get_current_span() is trace.INVALID_SPAN


def test_a_consumers_own_span_stays_current(spans):
    with (
        trace.get_tracer("test").start_as_current_span("consume") as span,
        bagtag.request(bagtag.extract({"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"})),
    ):
        assert trace.get_current_span() is span


def test_reused_headers_keep_nothing_of_the_last_request(spans):
    headers = {"Baggage": "mine=1", "accept": "*/*"}
    with bagtag.request(request_id="r-1", user_id="u-1"), trace.get_tracer("test").start_as_current_span("a"):
        bagtag.inject(headers)
    assert headers["baggage"] == "bagtag.request_id=r-1,user.id=u-1,mine=1"
    with bagtag.request(request_id="r-2"):
        assert bagtag.inject(dict(headers)) == {"accept": "*/*", "baggage": "bagtag.request_id=r-2"}
    assert bagtag.inject(headers) == {"accept": "*/*"}


def test_inject_says_what_it_takes():
    with pytest.raises(TypeError, match="takes a dict of headers"):
        bagtag.inject([])


@pytest.mark.parametrize("headers", [{}, {"baggage": "bagtag.request_id=r-2"}])
def test_a_message_takes_nothing_from_the_request_around_it(headers):
    with bagtag.request(user_id="u-1", tags="outer") as outer:
        with bagtag.request(bagtag.extract(headers)) as context:
            assert (context.user_id, context.tags, context.parent_id) == (None, (), None)
            assert context.request_id != outer.request_id
        with bagtag.request(RequestContext.EMPTY) as context:
            assert context.user_id == "u-1"


def test_tracestate_with_tabs_is_passed_on():
    sent = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "\ta=1\t,\t b=2 \t"}
    with bagtag.request(bagtag.extract(sent)):
        assert bagtag.inject()["tracestate"] == "a=1,b=2"
