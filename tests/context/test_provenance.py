"""Labels and claims stay what they are, through merges, copies, JSON and pauses."""

import base64
import copy
import json
import pickle
from datetime import UTC, datetime

import pytest

import bagtag
from bagtag import RequestContext
from bagtag.context import serialization
from bagtag.context.labels import Labels
from bagtag.context.model import UNSET, construct_unvalidated
from bagtag.context.origins import Origin
from bagtag.context.provenance import outgoing
from bagtag.context.runs import RunScope, agent_scope

LABELS = Labels("ann", "s", ["vip"], {"plan": "pro", "tenant": "acme"})

WAYS = [
    lambda context: RequestContext.model_validate_json(context.model_dump_json()),
    lambda context: RequestContext(**context.model_dump()),
    lambda context: pickle.loads(pickle.dumps(context)),
    lambda context: serialization.load(json.loads(json.dumps(serialization.dump(context)))),
    lambda context: context.model_copy(update={"session_id": context.session_id, "tags": context.tags}),
    RequestContext.child,
    copy.deepcopy,
]


def run(**options):
    """A run that has been, with its context."""
    scope = RunScope(known={"agent_id": "a"}, **options)
    scope.enter()
    scope.exit()
    return scope


@pytest.mark.parametrize("way", WAYS)
def test_a_label_is_never_sent_on_and_selects_no_store(way):
    RequestContext(user_id="ann", session_id="s").store.set("card", 1)
    context = way(run(labels=LABELS).context)
    assert (context.user_id, context.session_id, context.tags) == ("ann", "s", ("vip",))
    assert context.metadata == {"plan": "pro"}
    assert not context.store.contains("card")
    sent = outgoing(context)
    assert (sent.user_id, sent.session_id, sent.tags, sent.metadata) == (None, None, (), {})


@pytest.mark.parametrize("way", WAYS)
def test_an_anonymous_callers_session_never_becomes_proof(way):
    RequestContext(session_id="shared").store.set("card", 1)
    claimed = bagtag.extract({"baggage": "bagtag.request_id=r,session.id=shared"})
    assert not way(claimed).store.contains("card")


@pytest.mark.parametrize("way", WAYS)
def test_foundrys_user_is_never_sent_on(way):
    context = construct_unvalidated({**UNSET, "request_id": "r", "user_id": "f"}, {"user_id": Origin.FOUNDRY})
    assert (way(context).user_id, outgoing(way(context)).user_id) == ("f", None)


def test_a_plain_context_dumps_as_its_fields_and_keeps_its_schema():
    assert RequestContext(user_id="u").model_dump().keys() == RequestContext.model_fields.keys()
    for mode in ("validation", "serialization"):
        assert RequestContext.model_json_schema(mode=mode)["properties"].keys() == UNSET.keys()


def test_what_the_application_says_outranks_a_label_outside_it_or_inside():
    with bagtag.request(request_id="r", tags="vip", metadata={"plan": "free", "tenant": "t"}):
        scope = RunScope(known={}, labels=LABELS)
        scope.enter()
        with bagtag.request(user_id="ben") as inside:
            pass
        scope.exit()
    assert outgoing(scope.context).tags == ("vip",)
    assert scope.context.metadata == inside.metadata == {"plan": "free", "tenant": "t"}
    assert (inside.request_id, inside.user_id, inside.session_id) == ("r", "ben", None)


def test_a_label_past_a_limit_is_dropped_and_the_rest_are_kept():
    metadata = {"big": "x" * 70_000, "broken": "\ud800", "object": object(), 1: 1, "kept": 1}
    context = run(labels=Labels("u" * 201, object(), ["t" * 201, "kept"], metadata)).context
    assert (context.user_id, context.session_id) == (None, None)
    assert (context.tags, context.metadata) == (("kept",), {"kept": 1})
    assert run(labels=Labels(tags=list(range(101)))).context.tags == ()


def test_a_label_does_not_make_the_resumer_the_paused_user():
    def app(environ, start_response):
        resumes.append(run(labels=Labels("ann"), resuming=True, paused=paused))
        return []

    paused, resumes = RequestContext(request_id="p", user_id="ann", tags="private"), []
    bagtag.wsgi.RequestContextMiddleware(app)({}, None)
    assert (resumes[0].context.tags, resumes[0].resumed_by_another) == ((), True)


@pytest.mark.parametrize(
    ("resumer", "is_another"),
    [
        ({}, False),
        ({"user_id": "ann"}, False),
        ({"user_id": "ben"}, True),
        ({"metadata": {"tenant": "b"}}, True),
    ],
)
def test_a_run_knows_whether_somebody_else_resumes_it(resumer, is_another):
    paused = RequestContext(request_id="p", user_id="ann", metadata={"tenant": "a"})
    with bagtag.request(**resumer):
        assert run(resuming=True, paused=paused).resumed_by_another == is_another


@pytest.mark.parametrize(("named", "expected"), [(None, ["b", "c", "b"]), ("mine", ["mine"] * 3)])
def test_another_agent_takes_over_unless_the_application_named_one(named, expected):
    with bagtag.request(agent_id=named):
        scope = RunScope(known={"agent_id": "a"})
        scope.enter()
        scope.set_agent("b")
        seen = [bagtag.current().agent_id]
        with agent_scope("c"):
            seen.append(bagtag.current().agent_id)
        scope.exit()
    assert [*seen, scope.context.agent_id] == expected


def test_nested_metadata_cannot_be_changed_for_other_requests():
    given = {"roles": ["user"], "limits": {"daily": [1]}}
    context = RequestContext(metadata=given)
    given["roles"].append("changed")
    for way in WAYS:
        metadata = way(context).metadata
        with pytest.raises(TypeError, match="read-only"):
            metadata["roles"].append("admin")
        with pytest.raises(TypeError, match="read-only"):
            metadata["limits"]["daily"][0] = 9
    context.model_dump()["metadata"]["limits"]["daily"].append(2)
    assert context.metadata == {"roles": ["user"], "limits": {"daily": [1]}}


def test_no_field_is_lost_for_the_way_it_was_passed():
    when = datetime(2020, 1, 1, tzinfo=UTC)
    fields = dict.fromkeys(UNSET, "x") | {"created_at": when, "tags": ("t",), "metadata": {"k": 1}}
    expected = RequestContext(**fields)
    assert bagtag.request(**fields)(bagtag.current)() == expected
    for given in (None, RequestContext.EMPTY, RequestContext(), bagtag.extract({})):
        with bagtag.request(given, **fields | {"tags": iter("t")}) as context:
            assert context == expected
    with bagtag.request(RequestContext(metadata={"on": 1}), metadata={"on": True}) as context:
        assert context.metadata["on"] is True
    with pytest.raises(ValueError, match="tags"):
        bagtag.request(tags=(str(n) for n in range(101)))


@pytest.mark.parametrize("headers", [{}, {"baggage": "bagtag.request_id=sent"}])
def test_a_message_takes_nothing_from_its_surroundings(headers):
    with bagtag.request(user_id="ann", tags="a") as around:
        for given in (bagtag.extract(headers), bagtag.extract(headers).child()):
            with bagtag.request(given, session_id="s") as context:
                assert (context.user_id, context.tags, context.session_id) == (None, (), "s")
                assert around.request_id not in (context.request_id, context.parent_id)
                with bagtag.request(tags="nested") as nested:
                    assert nested.session_id == "s"
        with bagtag.request(RequestContext.EMPTY) as merged:
            assert merged.user_id == "ann"


PICKLED_BY_THE_FIRST_RELEASE = (
    "gASVjwEAAAAAAACMFGJhZ3RhZy5jb250ZXh0Lm1vZGVslIwOUmVxdWVzdENvbnRleHSUk5QpgZR9lCiMCF9fZGljdF9flH2UKIwK"
    "cmVxdWVzdF9pZJSMAXKUjAhhZ2VudF9pZJROjAl0aHJlYWRfaWSUTowJZnJhbWV3b3JrlE6MCmNyZWF0ZWRfYXSUTowHdXNlcl9p"
    "ZJSMAWaUjApzZXNzaW9uX2lklE6MBHRhZ3OUKYwIbWV0YWRhdGGUjBViYWd0YWcuY29udGV4dC52YWx1ZXOUjAhNZXRhZGF0YZST"
    "lH2UhZRSlIwJcGFyZW50X2lklE6MB2NhbGxfaWSUTnWMEl9fcHlkYW50aWNfZXh0cmFfX5ROjBdfX3B5ZGFudGljX2ZpZWxkc19z"
    "ZXRfX5SPlChoEGgNaApoGGgHaAtoD2gRaAxoGWgJkIwUX19weWRhbnRpY19wcml2YXRlX1+UfZQojAtfcHJvdmVuYW5jZZRLIIwH"
    "X2xvY2Fsc5RoAIwNUmVxdWVzdExvY2Fsc5STlClSlHV1Yi4="
)


def test_a_pickle_from_the_first_release_opens_with_its_origins():
    context = pickle.loads(base64.b64decode(PICKLED_BY_THE_FIRST_RELEASE))
    with bagtag.request(context):
        assert (bagtag.current().user_id, outgoing(bagtag.current()).user_id) == ("f", None)
