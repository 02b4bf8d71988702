import copy
import enum
import pickle
import random
from datetime import UTC, date, datetime, timedelta, timezone
from uuid import UUID

import pytest

import bagtag
from bagtag import RequestContext, RequestContextBuilder
from bagtag.context.masking import MASK, is_secret, masked
from tests.support.processes import run_python


class Plan(enum.Enum):
    PRO = "pro"


def test_the_builder_sets_every_field():
    context = (
        RequestContextBuilder()
        .with_request_id("r")
        .with_agent_id("a")
        .with_thread_id("t")
        .with_framework("mine")
        .with_metadata({"tenant": "t-1"})
        .add_metadata("region", "eu")
        .with_user_id("u")
        .with_session_id("s")
        .with_tags(["x", "y"])
        .add_tag("z")
        .with_parent_id("p")
        .build()
    )
    assert context.model_dump(exclude={"created_at"}) == {
        "request_id": "r",
        "agent_id": "a",
        "thread_id": "t",
        "framework": "mine",
        "user_id": "u",
        "session_id": "s",
        "tags": ("x", "y", "z"),
        "metadata": {"tenant": "t-1", "region": "eu"},
        "parent_id": "p",
        "call_id": None,
    }


def test_a_builder_can_go_on_without_changing_what_it_built():
    builder = RequestContextBuilder().add_metadata("a", 1)
    first = builder.build()
    assert builder.add_metadata("b", 2).build().metadata == {"a": 1, "b": 2}
    assert first.metadata == {"a": 1}


def test_no_request_id_is_made_at_construction():
    assert RequestContext(user_id="u").request_id is None


def test_request_ids_do_not_repeat_when_the_application_seeds_random():
    def one():
        random.seed(1)
        with bagtag.request() as context:
            return context.request_id

    assert one() != one()


@pytest.mark.parametrize(
    ("field", "given", "held"),
    [
        ("user_id", 42, "42"),
        ("user_id", 0, "0"),
        ("user_id", UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        ("user_id", "  u-1 ", "u-1"),
        ("user_id", " ", None),
        ("framework", Plan.PRO, "pro"),
        ("tags", "beta", ("beta",)),
        ("tags", ["a", " a", "", None, 7], ("a", "7")),
        ("tags", {"b", "a"}, ("a", "b")),
        ("tags", None, ()),
        ("metadata", None, {}),
        ("metadata", {"on": date(2027, 1, 2), 1: (Plan.PRO,)}, {"on": "2027-01-02", "1": ["pro"]}),
        (
            "created_at",
            datetime(2027, 1, 2, 1, tzinfo=timezone(timedelta(hours=1))),
            datetime(2027, 1, 2, tzinfo=UTC),
        ),
    ],
)
def test_values_are_taken_as_people_pass_them(field, given, held):
    assert getattr(RequestContext(**{field: given}), field) == held


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("user_id", "u" * 201, "the limit is 200"),
        ("session_id", object(), "not object"),
        ("user_id", True, "not bool"),
        ("user_id", "\ud800", "surrogate"),
        ("tags", [str(n) for n in range(101)], "the limit is 100"),
        ("metadata", {"big": "x" * 65536}, "the limit is 65536"),
        ("metadata", {"socket": object()}, "serialize"),
        ("metadata", ["a"], "must be a mapping"),
        ("user", "u", "not permitted"),
    ],
)
def test_an_invalid_value_is_refused_by_name(field, value, cause):
    with pytest.raises(ValueError, match=f"(?s){field}.*{cause}"):
        bagtag.request(**{field: value})


def test_a_context_survives_json_pickle_and_copy():
    with bagtag.request(user_id="ü", tags=["a"], metadata={"n": [1, {"x": None}]}, call_id="c") as context:
        context.store.set("lock", (n for n in "unpicklable"))
    assert RequestContext.model_validate_json(context.model_dump_json()) == context
    assert copy.deepcopy(context) == context
    restored = pickle.loads(pickle.dumps(context))
    assert restored == context
    assert hash(restored) == hash(context)
    assert not restored.store.contains("lock")
    assert "user_id" in RequestContext.model_json_schema()["properties"]


def test_a_context_cannot_be_changed():
    source = {"nested": {"a": 1}}
    context = RequestContext(metadata=source)
    source["nested"]["a"] = 2
    assert context.metadata == {"nested": {"a": 1}}
    with pytest.raises(ValueError, match="frozen"):
        context.user_id = "u"
    with pytest.raises(TypeError, match="read-only"):
        context.metadata["tenant"] = "other"
    with pytest.raises(ValueError, match="user_id"):
        context.model_copy(update={"user_id": "u" * 201})


def test_outside_a_request_the_context_is_empty():
    assert bagtag.current() is RequestContext.EMPTY
    assert not RequestContext.EMPTY
    assert not any(RequestContext.EMPTY.model_dump().values())
    assert not pickle.loads(pickle.dumps(RequestContext.EMPTY))
    assert RequestContext()


def test_a_child_is_a_new_request_of_the_same_user():
    parent = RequestContext(request_id="r", user_id="u", session_id="s", tags="a")
    child = parent.child()
    assert (child.parent_id, child.user_id, child.session_id, child.tags) == ("r", "u", "s", ("a",))
    assert child.request_id not in (None, "r")


@pytest.mark.parametrize(
    "key",
    ["password", "db.password", "API_KEY", "apiKey", "x-api-key", "accessToken", "client secret", "token2"],
)
def test_keys_that_name_a_secret(key):
    assert is_secret(key)


@pytest.mark.parametrize("key", ["max_tokens", "token_count", "secretary", "cache_key", "tenant", "monkey"])
def test_keys_that_do_not(key):
    assert not is_secret(key)


def test_secrets_are_masked_at_any_depth():
    assert masked({"db": [{"password": "p", "host": "h"}]}) == {"db": [{"password": MASK, "host": "h"}]}


def test_importing_bagtag_loads_and_starts_nothing():
    run_python("""
        import sys, threading, bagtag
        loaded = lambda *names: [module for module in sys.modules if module.startswith(names)]
        assert not loaded("langchain", "langgraph", "pydantic", "opentelemetry")
        assert threading.active_count() == 1
        for name in bagtag.__all__:
            assert "paused_context" in name or getattr(bagtag, name)
        bagtag.setup()
        assert not loaded("langchain", "langgraph", "pydantic_ai", "langfuse")
    """)
