import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

import bagtag
from bagtag import RequestContext
from bagtag.context import store
from bagtag.context.model import UNSET, construct_unvalidated
from bagtag.context.origins import Origin


class Finding(pydantic.BaseModel):
    score: int


@pytest.fixture(autouse=True)
def _no_sessions():
    store.sessions.recent.clear()
    gc.collect()


def of(**fields):
    return RequestContext(**fields).store


def test_values_come_back_typed():
    scratch = of(user_id="u", session_id="s")
    scratch.set("found", [{"score": "3"}])
    assert scratch.get("found", list[Finding]) == [Finding(score=3)]
    assert scratch.get("absent", Finding) is None
    with pytest.raises(pydantic.ValidationError):
        scratch.get("found", int)
    scratch.remove("found")
    assert not scratch.contains("found")
    scratch.set("a", 1)
    scratch.clear()
    assert scratch.get("a") is None


def test_only_the_same_tenant_user_and_session_share():
    same = {"user_id": "u", "session_id": "s", "metadata": {"tenant": "t"}}
    of(**same).set("k", 1)
    assert of(**same).get("k") == 1
    for change in ({"user_id": "v"}, {"user_id": None}, {"session_id": "r"}, {"metadata": {}}):
        assert not of(**same | change).contains("k")


def test_without_a_session_it_belongs_to_one_request_and_is_not_found_by_id():
    with bagtag.request(request_id="r", user_id="u") as context:
        context.store.set("k", 1)
        with bagtag.request(tags="nested") as nested:
            assert nested.store.get("k") == 1
        assert not context.child().store.contains("k")
    with bagtag.request(request_id="r", user_id="u") as again:
        assert not again.store.contains("k")


def test_an_anonymous_callers_session_opens_nothing():
    of(session_id="s").set("k", 1)
    from_header = construct_unvalidated(
        {**UNSET, "request_id": "r", "session_id": "s"}, {"session_id": Origin.CALLER}
    )
    with bagtag.request(from_header) as context:
        assert not context.store.contains("k")
        assert not context.child().store.contains("k")


def test_there_is_none_outside_a_request():
    with pytest.raises(LookupError, match="outside a request"):
        bagtag.current().store.get("k")


def test_a_value_past_the_limit_is_refused_and_nothing_is_lost():
    scratch = of(user_id="u", session_id="s")
    scratch.set("k", "kept")
    with pytest.raises(ValueError, match="at most 16 MiB"):
        scratch.set("k", {"pages": [bytes(2**20) for _ in range(17)]})
    assert scratch.get("k") == "kept"


def test_old_sessions_are_dropped_but_not_one_that_a_request_is_using():
    with bagtag.request(user_id="u", session_id="busy") as busy:
        busy.store.set("k", 1)
        for n in range(10_000):
            of(user_id="u", session_id=n).set("k", n)
        assert of(user_id="u", session_id="busy").get("k") == 1
    assert len(store.sessions.alive) <= store.MAX_SESSIONS + 1
    assert of(user_id="u", session_id=9_999).get("k") == 9_999
    assert of(user_id="u", session_id=0).get("k") is None


def test_an_idle_session_is_dropped():
    of(user_id="u", session_id="s").set("k", 1)
    store.sessions.recent.expire(store.sessions.recent.timer() + store.IDLE_SECONDS + 1)
    assert not of(user_id="u", session_id="s").contains("k")


def test_threads_lose_no_write():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: of(user_id="u", session_id="s").set(str(n), n), range(2000)))
    scratch = of(user_id="u", session_id="s")
    assert [scratch.get(str(n)) for n in range(2000)] == list(range(2000))


def remember(value):
    scratch = bagtag.current().store
    found = scratch.get("card")
    scratch.set("card", value)
    return found


@pytest.mark.parametrize(
    "field", [lambda name: {"user_id": name}, lambda name: {"metadata": {"tenant": name}}]
)
def test_two_users_or_tenants_in_one_request_never_share(field):
    found = []
    with bagtag.request(tags="batch"):
        for name in ("ann", "ben", "ann"):
            with bagtag.request(**field(name)):
                found.append(remember(name))
        found.append(remember("nobody"))
    assert found == [None, None, "ann", None]


def test_what_nobody_stored_goes_to_the_first_user_even_one_who_never_looks():
    with bagtag.request():
        remember("basket")
        with bagtag.request(user_id="ann"):
            pass
        with bagtag.request(user_id="ben"):
            assert remember("ben") is None
        with bagtag.request(user_id="ann"):
            assert remember("ann") == "basket"
        assert remember("nobody") == "basket"


@pytest.mark.parametrize("session", [None, "s"])
def test_an_anonymous_requests_store_goes_to_the_first_user_that_it_identifies(session):
    def app(environ, start_response):
        early = bagtag.current()
        found.append(remember("basket"))
        for name in ("ann", "ben", "ann"):
            bagtag.identify(user_id=name, session_id=session)
            found.append(remember(name))
        found.append(early.store.get("card"))
        return []

    found = []
    bagtag.wsgi.RequestContextMiddleware(app)({}, None)
    assert found == [None, "basket", None, "ann", "basket"]


def test_each_call_of_a_decorated_function_has_a_store_of_its_own():
    job = bagtag.request(request_id="nightly")(remember)
    assert [job(1), job(2)] == [None, None]


@pytest.mark.parametrize("session", [None, "s"])
def test_an_endless_request_does_not_keep_every_users_store(session):
    stores = weakref.WeakSet()
    with bagtag.request(tags="worker"):
        for n in range(2 * store.MAX_SESSIONS):
            with bagtag.request(user_id=n, session_id=session) as context:
                context.store.set("k", n)
                stores.add(context.store)
        gc.collect()
        assert len(stores) <= store.MAX_SESSIONS + 2


def test_copies_of_a_context_with_no_request_share_nothing():
    RequestContext.EMPTY.model_copy(update={"tags": "a"}).store.set("card", 1)
    assert not RequestContext.EMPTY.model_copy(update={"tags": "b"}).store.contains("card")
