import atexit
import os
import socket
import tempfile

import pytest
from hypothesis import settings

from bagtag import guard

# Nothing in the suite, or in a process that it starts, may reach an outside host or the user's own store.
for name in list(os.environ):
    if name.startswith(("OTEL_", "LANGFUSE_", "LANGSMITH_", "LOGFIRE_", "FOUNDRY_", "BAGTAG_")):
        del os.environ[name]
_data_home = tempfile.TemporaryDirectory(prefix="bagtag-tests-")
_refusing = socket.socket()  # Bound, so that the port is ours, but not listening.
_refusing.bind(("127.0.0.1", 0))
atexit.register(_refusing.close)
os.environ.update(
    LANGSMITH_TRACING="false",
    LANGFUSE_BASE_URL=f"http://127.0.0.1:{_refusing.getsockname()[1]}",
    LOGFIRE_SEND_TO_LOGFIRE="false",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    XDG_CACHE_HOME=os.path.join(_data_home.name, "cache"),
    XDG_DATA_HOME=_data_home.name,
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _strict_guard(monkeypatch):
    monkeypatch.setattr(guard, "strict", True)
    monkeypatch.setattr(guard, "_logged", set())
