import pytest

import bagtag
from tests.support.echo import Echo


@pytest.fixture(autouse=True)
def _nothing_left_on():
    """A middleware that is added by hand switches the baggage filter on."""
    yield
    bagtag.shutdown()


@pytest.fixture(params=[True, False], ids=["sampled", "unsampled"])
def sampled(request, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_on" if request.param else "always_off")
    return request.param


@pytest.fixture
def spans(sampled, request):
    """bagtag is on and trusts `localhost`, once with every trace sampled and once with none."""
    spans = request.getfixturevalue("bagtag_spans")
    bagtag.setup(trusted_hosts="localhost")
    yield spans
    assert sampled or not spans


@pytest.fixture(scope="session")
def _echo():
    with Echo() as echo:
        yield echo


@pytest.fixture
def echo(_echo):
    _echo.seen.clear()
    return _echo
