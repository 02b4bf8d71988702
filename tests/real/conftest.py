from pathlib import Path

import httpx
import pytest

from tests.support.openai_server import openai_server
from tests.support.processes import eventually, free_port, serving
from tests.support.programs import require


@pytest.fixture(scope="module")
def stand_in():
    with openai_server() as url:
        yield url


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory):
    """A real model, from the folder that .ci/fetch-model prints."""
    program, port = Path(require("llama-server")), free_port()
    model = program.with_name("model.gguf")
    if not model.exists():
        pytest.skip(f"{program} has no model beside it; put the folder from .ci/fetch-model first on PATH")
    options = ("--offline", "--alias", "smollm2", "--ctx-size", 1024, "--parallel", 1, "--threads", 1)
    url = f"http://127.0.0.1:{port}/v1"
    with (
        (tmp_path_factory.mktemp("llama") / "log").open("w") as log,
        serving(program, "-m", model, "--host", "127.0.0.1", "--port", port, *options, port=port, output=log),
    ):
        eventually(lambda: httpx.get(f"{url}/health", timeout=120).is_success, 120)
        yield url
