"""The programs in the manual."""

import re
from importlib.util import find_spec

import pytest

# Only some environments have these. A page that imports anything else must run in all of them.
OPTIONAL = """agent_framework agents arq claude_agent_sdk crewai dramatiq gradio google.adk langgraph_api
    llama_index logfire rq strands streamlit"""


def blocks(markdown):
    return re.findall(r"^```python\n(.*?)^```", markdown, re.S | re.M)


def _is_installed(module):
    return all(map(find_spec, [module.partition(".")[0], module]))


def optional_imports(program):
    return [module for module in OPTIONAL.split() if re.search(rf"^(from|import) {module}\b", program, re.M)]


def skip_without_imports(program):
    for module in optional_imports(program):
        if not _is_installed(module):
            pytest.skip(f"{module} is not installed")
