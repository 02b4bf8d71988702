import pytest
from opentelemetry.sdk.trace import TracerProvider

import bagtag
from tests.support.langfuse_query import LangfuseServer


@pytest.fixture
def server(monkeypatch):
    """A Langfuse server. Its project `test` is not in the variables until `shared` puts it there."""
    with LangfuseServer() as running:
        monkeypatch.setenv("LANGFUSE_BASE_URL", running.url)
        yield running


@pytest.fixture
def shared(server, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def provider(server):
    bagtag.shutdown()
    made = TracerProvider(shutdown_on_exit=False)
    yield made
    bagtag.shutdown()
    made.shutdown()


@pytest.fixture
def setup(provider):
    return lambda **options: bagtag.setup(tracer_provider=provider, **options)


@pytest.fixture
def client(server, provider):
    """Makes a client of the real SDK for a project."""
    langfuse = pytest.importorskip("langfuse")
    from langfuse._client.resource_manager import LangfuseResourceManager

    yield lambda name, **options: langfuse.Langfuse(**server.keys(name), tracer_provider=provider, **options)
    LangfuseResourceManager.reset()


@pytest.fixture
def ask():
    """Runs an agent in a request, and returns the trace id."""
    from langchain.agents import create_agent

    from bagtag.cli.demo.models import langchain_model

    agent = create_agent(langchain_model("Hello"), name="support")

    def run(tenant=None, **fields):
        with bagtag.request(metadata={} if tenant is None else {"tenant": tenant}, **fields):
            agent.invoke({"messages": [("user", "Hi")]})
            return bagtag.trace_id()

    run.agent = agent
    return run
