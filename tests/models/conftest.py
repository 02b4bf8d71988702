import pytest

from tests.models.providers import Reply, provider


@pytest.fixture(scope="session")
def _provider():
    with provider() as server:
        yield server


@pytest.fixture
def server(_provider, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    _provider.will_say(Reply())
    return _provider
