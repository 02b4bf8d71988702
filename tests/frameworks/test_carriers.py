"""Every kind of object that can hold a `request_context`."""

import asyncio
import collections
import copy
import dataclasses
import importlib
import json
import pickle
import sys
import threading
from types import SimpleNamespace
from typing import NamedTuple, TypedDict

import httpx
import pydantic
import pytest

import bagtag
from bagtag import RequestContext
from bagtag.context import carriers
from tests.support.frameworks import Carrier, LangGraph, PydanticAI

Maybe = RequestContext | None


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlots:
    request_context: Maybe = None


@dataclasses.dataclass
class Derived(Carrier):
    extra: int = 0


class Model(pydantic.BaseModel):
    request_context: Maybe = None


class FrozenModel(pydantic.BaseModel, frozen=True):
    request_context: "RequestContext | None" = None


class Plain:
    def __init__(self, request_context: Maybe = None):
        self.request_context = request_context


class Untyped:
    def __init__(self, request_context=None):
        self.request_context = request_context


class Tuple(NamedTuple):
    request_context: Maybe = None


class Annotated:
    request_context: Maybe


class Schema(TypedDict, total=False):
    count: int
    request_context: Maybe


CLASSES = [Carrier, FrozenSlots, Derived, Model, FrozenModel, Plain, Tuple]
both = pytest.mark.parametrize("agent", [PydanticAI, LangGraph])
pytestmark = pytest.mark.usefixtures("bagtag_spans")


@both
@pytest.mark.parametrize("cls", CLASSES)
def test_the_callers_own_object_answers_with_the_runs_context(agent, cls):
    given = RequestContext(user_id="u")
    mine, other = cls(request_context=given), cls()

    def body(carrier):
        assert carrier is mine
        assert other.request_context is None
        return f"{carrier.request_context.user_id} {carrier.request_context.agent_id}"

    assert agent(body, schema=cls).run(mine) == "the answer is u support"
    assert mine.request_context is given
    assert pickle.loads(pickle.dumps(mine)).request_context == given


def test_a_field_that_is_only_annotated_is_filled_during_the_run():
    carrier = Annotated()
    assert PydanticAI(lambda deps: deps.request_context.agent_id).run(carrier) == "the answer is support"
    assert not hasattr(carrier, "request_context")


@pytest.mark.parametrize("cls", CLASSES)
def test_shutdown_leaves_the_class_as_it_was(cls):
    before = dict(vars(cls))
    PydanticAI().run(cls())
    assert dict(vars(cls)) != before or cls is Derived
    bagtag.shutdown()
    assert vars(cls).get("request_context", "absent") is before.get("request_context", "absent")


def test_a_class_in_use_can_still_be_written_and_subclassed():
    PydanticAI().run(Carrier())
    PydanticAI().run(Model())
    later = dataclasses.make_dataclass("Later", [("more", int, 1)], bases=(Carrier,))
    for carrier in (later(), pydantic.create_model("Later", __base__=Model)()):
        assert carrier.request_context is None
        carrier.request_context = given = RequestContext(user_id="u")
        assert carrier.request_context is given


@both
@pytest.mark.parametrize(("schema", "start"), [(dict, {"request_context": RequestContext()}), (Schema, {})])
async def test_a_dict_is_the_runs_own_and_its_changes_reach_the_callers(agent, schema, start):
    shared = {"count": 0, "gone": 1, **start}

    def body(carrier):
        with lock:
            carrier["count"] += 1
        carrier.pop("gone", None)
        carrier.update(seen=True)
        assert json.loads(json.dumps(carrier, default=str)).keys() == {"count", "seen", "request_context"}
        assert {**carrier}["request_context"] is carrier.get("request_context") is bagtag.current()
        return carrier["request_context"].user_id

    async def one(n):
        with bagtag.request(user_id=n):
            return await built.arun(shared)

    built, lock = agent(body, schema=schema), threading.Lock()
    assert await asyncio.gather(*map(one, range(20))) == [f"the answer is {n}" for n in range(20)]
    assert shared == {"count": 20, "seen": True, **start}


def test_a_dict_that_langgraph_makes_into_the_schema_is_filled():
    agent = LangGraph(lambda carrier: f"{carrier.region} {carrier.request_context.user_id}")
    assert agent.run({"region": "us", "request_context": {"user_id": "u"}}) == "the answer is us u"
    with pytest.raises(TypeError, match="unknown"):
        agent.run({"unknown": 1})


@dataclasses.dataclass
class HasItsOwn:
    request_context: dict | None = None


@both
@pytest.mark.parametrize(
    "carrier",
    [
        None,
        7,
        {"a": 1},
        {"request_context": "mine"},
        HasItsOwn(),
        Untyped({"user_id": "x"}),
        Untyped(),
        {"request_context": None},
        SimpleNamespace(a=1),
    ],
)
def test_other_objects_are_left_alone_and_current_still_works(agent, carrier):
    before = getattr(carrier, "request_context", None)

    def body(got):
        assert got is carrier
        assert getattr(got, "request_context", None) is before
        return bagtag.current().agent_id

    assert agent(body, schema=type(carrier)).run(carrier) == "the answer is support"


def test_a_carriers_other_fields_are_never_read(bagtag_spans):
    carrier = Plain()
    carrier.user_id = "not for tracing"
    PydanticAI().run(carrier)
    assert bagtag_spans.contexts[0].user_id is None


def test_overridden_deps_are_the_carrier():
    agent = PydanticAI(lambda deps: deps.request_context.user_id)
    with agent.native.override(deps=Carrier(request_context=RequestContext(user_id="override"))):
        assert (
            agent.run(Carrier(request_context=RequestContext(user_id="passed"))) == "the answer is override"
        )


@pytest.mark.parametrize("make", [Carrier, FrozenSlots, lambda: {"request_context": None}])
def test_a_remote_graph_is_sent_only_what_the_caller_put_in_the_carrier(make, bagtag_spans):
    from langgraph.pregel.remote import RemoteGraph
    from langgraph_sdk.client import SyncLangGraphClient

    def server(request):
        sent.append(json.loads(request.content)["context"])
        events = 'event: values\ndata: {"reply": "done"}\n\n'
        return httpx.Response(200, headers={"content-type": "text/event-stream"}, text=events)

    sent, carrier = [], make()
    client = httpx.Client(base_url="http://server", transport=httpx.MockTransport(server))
    remote = RemoteGraph("remote", sync_client=SyncLangGraphClient(client))
    with bagtag.request(user_id="u"):
        LangGraph(lambda context: remote.invoke({}, context=context)["reply"], schema=type(carrier)).run(
            carrier
        )
    assert [context["request_context"] for context in sent] == [None]
    assert [span.attributes["user.id"] for span in bagtag_spans.named("invoke_workflow remote")] == ["u"]


@dataclasses.dataclass(frozen=True, order=True)
class Key:
    region: str = "eu"
    request_context: Maybe = None


class OwnEquality(Plain):
    def __eq__(self, other):
        return self._key() == other._key()

    def __hash__(self):
        return hash(self._key())

    def _key(self):
        return (self.request_context,)


@both
@pytest.mark.parametrize("cls", [Key, FrozenSlots, FrozenModel, Tuple, OwnEquality])
def test_a_carrier_is_the_same_key_during_a_run(agent, cls):
    pools = {cls(): "found"}

    def body(carrier):
        assert carrier == cls() and not carrier != cls() and carrier.request_context  # noqa: SIM202
        return pools[carrier] and pools[pickle.loads(pickle.dumps(carrier))]

    assert agent(body, schema=cls).run(cls()) == "the answer is found"


class Settings(dict):
    def region(self):
        return self["region"]


@both
@pytest.mark.parametrize("cls", [Settings, collections.OrderedDict])
def test_another_kind_of_dict_is_given_to_the_run_itself(agent, cls):
    given = RequestContext(user_id="u")
    mine = cls(region="eu", request_context=given)

    def body(carrier):
        assert carrier is mine
        if cls is Settings:
            assert carrier["request_context"] is carrier.get("request_context") is bagtag.current()
        return f"{carrier['region']} {bagtag.current().user_id}"

    assert agent(body, schema=cls).run(mine) == "the answer is eu u"
    assert mine["request_context"] is given


def test_a_runs_dict_equals_the_callers_and_is_saved_as_it():
    mine = {"count": 1}

    def body(carrier):
        assert carrier == mine and mine == carrier and not carrier != mine  # noqa: SIM202
        with carriers.suspended():
            assert json.dumps(carrier) == json.dumps(mine)
        assert type(carrier)(a=1) == {"a": 1}
        copies = [pickle.loads(pickle.dumps(carrier)), copy.deepcopy(carrier)]
        return str([(type(each), each) for each in copies] == [(dict, mine)] * 2)

    assert PydanticAI(body, schema=Schema).run(mine) == "the answer is True"


def test_cloudpickle_can_copy_a_class_that_has_been_a_carrier():
    cloudpickle = pytest.importorskip("cloudpickle")

    @dataclasses.dataclass(frozen=True)
    class Local:
        request_context: Maybe

    agent = PydanticAI(lambda deps: deps.request_context.agent_id)
    agent.run(Local(None))
    again = cloudpickle.loads(cloudpickle.dumps(Local(None)))
    assert (again, again.request_context) == (Local(None), None)
    assert agent.run(again) == "the answer is support"


@pytest.mark.parametrize(
    ("imports", "annotation", "is_ours"),
    [
        ("from bagtag import RequestContext", "RequestContext | None", True),
        ("from bagtag import RequestContext as Who", "Optional[Who]", True),
        ("import bagtag", "Annotated[bagtag.RequestContext | None, 'who']", True),
        ("from not_installed import RequestContext", "RequestContext | None", False),
        ("from bagtag import RequestContext", "list[RequestContext] | None", False),
        ("import not_installed", "not_installed.RequestContext | None", False),
    ],
)
def test_a_type_that_is_imported_only_for_checking(imports, annotation, is_ours, tmp_path, monkeypatch):
    (tmp_path / "declares.py").write_text(
        "from __future__ import annotations\nfrom typing import TYPE_CHECKING, Annotated, Optional\n"
        f"if TYPE_CHECKING:\n    {imports}\nclass Deps:\n    request_context: {annotation} = None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    deps = importlib.import_module("declares").Deps()
    try:
        assert (carriers.prepare(deps)[0] is deps) == is_ours
    finally:
        del sys.modules["declares"]


def test_the_applications_own_property_is_not_read():
    class Lazy:
        @property
        def request_context(self) -> dict:
            read.append(True)

    read = []
    assert PydanticAI().run(Lazy()) == "the answer is done"
    assert not read


def in_a_request(work, *, trust, signed_in=None):
    from starlette.responses import PlainTextResponse
    from starlette.testclient import TestClient

    async def app(scope, receive, send):
        if signed_in:
            bagtag.identify(user_id=signed_in)
        await PlainTextResponse(await work())(scope, receive, send)

    return TestClient(bagtag.asgi.RequestContextMiddleware(app, trust=trust)).get("/").text


@pytest.mark.parametrize("schema", [Schema, Carrier, Model])
@pytest.mark.parametrize(
    ("trust", "signed_in", "expected"),
    [
        (False, None, "None ()"),
        (False, "ann", "ann ()"),
        (True, "ann", "ann ()"),
        (True, None, "ben ('vip',)"),
    ],
)
def test_a_callers_json_counts_as_its_headers_would(schema, trust, signed_in, expected):
    agent = LangGraph(lambda _: f"{bagtag.current().user_id} {bagtag.current().tags}", schema=schema)
    body = {"request_context": {"user_id": "ben", "tags": ["vip"]}}
    reply = in_a_request(lambda: agent.arun(body), trust=trust, signed_in=signed_in)
    assert reply == f"the answer is {expected}"


def test_a_context_that_the_application_made_outranks_the_signed_in_user():
    agent = PydanticAI(lambda deps: deps.request_context.user_id)
    deps = Model(request_context=RequestContext.model_validate({"user_id": "ben"}))
    assert in_a_request(lambda: agent.arun(deps), trust=False, signed_in="ann") == "the answer is ben"


@pytest.mark.parametrize("schema", [Schema, Carrier, Model])
@pytest.mark.parametrize(
    "bad",
    [{"locale": "en"}, {"session_id": ["x"]}, {"metadata": 7}, {"created_at": "0001-01-01T00:00+14:00"}],
)
def test_bad_json_costs_neither_a_span_nor_the_good_fields(schema, bad, bagtag_spans):
    agent = LangGraph(lambda _: bagtag.current().user_id, schema=schema)
    assert agent.run({"request_context": {"user_id": "u", **bad}}) == "the answer is u"
    assert len(bagtag_spans.runs) == 1


def test_with_the_row_switched_off_a_carrier_is_read_and_not_filled(monkeypatch):
    bagtag.shutdown()
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "bagtag_carriers")
    before, given = dict(vars(Carrier)), RequestContext(user_id="u")
    agent = PydanticAI(lambda deps: f"{deps.request_context is given} {bagtag.current().user_id}")
    assert (
        bagtag.Agent(agent.native)
        .run_sync("hi", deps=Carrier(request_context=given))
        .output.endswith("True u")
    )
    assert dict(vars(Carrier)) == before


def test_shutdown_restores_a_class_that_an_agent_used_without_setup():
    bagtag.shutdown()
    before = dict(vars(Carrier))
    agent = bagtag.Agent(PydanticAI(lambda deps: deps.request_context.agent_id).native)
    assert agent.run_sync("hi", deps=Carrier()).output == "the answer is support"
    bagtag.shutdown()
    assert dict(vars(Carrier)) == before
