import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bagtag import RequestContext
from bagtag.context import serialization
from bagtag.context.merge import merge
from bagtag.context.model import origins_of
from bagtag.tracing import pauses


def contexts(name, users=(None, "u-1", "u-2"), tenants=(None, "t-1", "t-2")):
    """Each value carries the name of its source."""
    mine = st.sampled_from([None, name])
    return st.none() | st.builds(
        lambda tenant, extra, **fields: RequestContext(
            metadata=extra | ({"tenant": tenant} if tenant else {}), **fields
        ),
        tenant=st.sampled_from(tenants),
        extra=st.dictionaries(st.sampled_from("abc"), st.just(name)),
        user_id=st.sampled_from(users),
        tags=st.lists(st.sampled_from([name, "shared"])),
        **dict.fromkeys(["request_id", "session_id", "agent_id", "thread_id", "call_id"], mine),
    )


NAMES = ("carrier", "scope", "paused")
anyones = st.tuples(*map(contexts, NAMES))
one_users = st.tuples(*(contexts(name, (None, "u-1"), (None, "t-1")) for name in NAMES))


@given(one_users)
def test_each_field_takes_the_first_value(sources):
    merged, present = merge(*sources), [source for source in sources if source]
    for field in ("user_id", "session_id", "agent_id", "thread_id", "call_id"):
        assert getattr(merged, field) == next(filter(None, (getattr(s, field) for s in present)), None)
    assert merged.metadata == {k: v for source in reversed(present) for k, v in source.metadata.items()}
    assert sorted(merged.tags) == sorted({tag for source in present for tag in source.tags})
    assert merged.request_id


@given(anyones)
def test_another_user_or_tenant_lends_nothing(sources):
    merged = merge(*sources)
    values = json.dumps(merged.model_dump(mode="json", exclude={"parent_id"}))
    for name, source in zip(NAMES, sources, strict=True):
        if source and (
            source.user_id not in (None, merged.user_id)
            or source.metadata.get("tenant") not in (None, merged.metadata.get("tenant"))
        ):
            assert name not in values


@given(anyones)
def test_merging_a_result_with_itself_changes_nothing(sources):
    merged = merge(*sources, known={"agent_id": "known"})
    assert merge(merged, merged) == merged


@given(anyones)
def test_a_different_request_id_gets_the_paused_or_enclosing_one_as_parent(sources):
    _, scope, paused = sources
    merged = merge(*sources, paused_id=paused and paused.request_id)
    others = [s.request_id for s in (paused, scope) if s and s.request_id not in (None, merged.request_id)]
    assert merged.parent_id == next(iter(others), None)


def test_a_nested_run_infers_its_own_names_unless_the_user_set_them():
    outer = merge(
        RequestContext(framework="mine"), known={"agent_id": "a", "framework": "x", "thread_id": "t"}
    )
    inner = merge(None, outer, known={"agent_id": "b", "framework": "y", "thread_id": "t2"})
    assert (inner.agent_id, inner.framework, inner.thread_id) == ("b", "mine", "t2")
    assert inner.request_id == outer.request_id


@given(anyones)
def test_a_saved_context_comes_back_without_its_call_id(sources):
    merged = merge(*sources, known={"agent_id": "known"})
    restored = serialization.load(json.loads(json.dumps(serialization.dump(merged))))
    assert restored == merged.model_copy(update={"call_id": None})
    assert serialization.dump(restored) == serialization.dump(merged)


def test_a_context_that_merging_took_past_the_limits_is_saved_whole():
    halves = [RequestContext(tags=[f"{half}{n}" for n in range(100)]) for half in "ab"]
    assert len(serialization.load(serialization.dump(merge(*halves))).tags) == 200


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from([*RequestContext.model_fields, "span", "marks"]), json_values))
def test_a_damaged_pause_is_read_or_ignored_and_never_raises(fields):
    pause = pauses.load({pauses.KEY: json.dumps({"v": 1, **fields})}, identity=False)
    assert pause is None or (pause.context.user_id is None and not pause.context.metadata)


FORMAT_1 = (
    '{"v":1,"request_id":"req-1","agent_id":"refunds","thread_id":"t-7","framework":"langgraph",'
    '"created_at":"2027-01-02T06:00:00+00:00","user_id":"u-123","session_id":"s-456","tags":["beta"],'
    '"metadata":{"tenant":"t-1","n":[1]},"parent_id":"req-0",'
    '"marks":["agent_inferred","framework_inferred","thread_inferred","session_from_caller","user_from_foundry"],'
    '"span":"0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}'
)


def test_format_1_opens_whole():
    context, span = pauses.load({"bagtag": FORMAT_1}, identity=True)
    assert (context.user_id, context.metadata, span.span_id) == (
        "u-123",
        {"tenant": "t-1", "n": [1]},
        0xB7AD6B7169203331,
    )
    assert origins_of(context)
    assert pauses.dump(context, span, identity=True) == FORMAT_1


@pytest.mark.parametrize("text", ['{"v":2,"request_id":"r"}', "[", "7", 7, '{"v":1,"span":"0-0-0"}'])
def test_a_newer_or_damaged_pause_is_ignored(text):
    assert pauses.load({"bagtag": text}, identity=True) is None
