"""`bagtag demo`: real agents on scripted models, and then what they left in the local store."""

import os
import sys
from datetime import UTC, datetime
from importlib import import_module
from importlib.util import find_spec

from rich.console import Console

import bagtag
from bagtag import query
from bagtag.cli.console import default_console
from bagtag.cli.listing import print_requests
from bagtag.cli.terminal import print_session, print_story
from bagtag.cli.usage_table import print_usage
from bagtag.settings import Environment, Settings

_NEEDS = ("pydantic_ai", "langchain", "langgraph", "deepagents")


def main() -> None:
    if missing := [name for name in _NEEDS if find_spec(name) is None]:
        sys.exit(
            f"The demo needs {', '.join(missing)}: install bagtag with its `demo` extra, as bagtag[demo]."
        )
    store = Settings().local_store.path
    _stay_on_this_machine(str(store))
    console, began = default_console(), datetime.now(UTC)
    console.print("Running real agents on scripted models, with no keys and no network.", style="dim")
    # The frameworks read the environment as they are imported, so this must come after it is set.
    stories = import_module("bagtag.cli.demo.stories")

    stories.order("warm-up")  # Untraced. Its first run is mostly PydanticAI's own imports.
    bagtag.setup(capture_content=True)
    suffix = os.urandom(2).hex()  # Each demo's requests are new ones.
    told = [(story.__doc__, story(f"{story.__name__}-{suffix}")) for story in stories.STORIES]
    bagtag.feedback(f"order-{suffix}", "helpful", False, comment="It did not say when.")
    if not bagtag.flush():
        sys.exit(f"The spans could not be written to {store}; set BAGTAG_DB to another file.")

    for title, request_id in told:
        _introduce(console, title, f"show {request_id}")
        print_story(query.lookup(request_id), console)
    _introduce(console, "Who asked for what", "find --tag demo --since 1m")
    print_requests(query.search(tags=["demo"], since=began), console)
    session_id = stories.session_of(f"order-{suffix}")
    _introduce(console, "One customer's whole conversation", f"show --session {session_id}")
    print_session(query.session(session_id), console)
    _introduce(console, "What each tenant would have cost", "usage --by tenant --tag demo --since 1m")
    print_usage(query.usage("tenant", tags=["demo"], since=began), "tenant", console)


def _introduce(console: Console, title: str, command: str) -> None:
    console.print()
    console.rule(title, align="left", style="dim")
    console.print(f"$ bagtag {command}\n", style="bold", highlight=False)


def _stay_on_this_machine(store: str) -> None:
    for name in Environment().starting_with("OTEL_", "LANGFUSE_", "LANGSMITH_", "LANGCHAIN_", "LOGFIRE_"):
        del os.environ[name]
    os.environ.update(
        BAGTAG_DB=store,
        OTEL_SERVICE_NAME="demo",
        LANGSMITH_TRACING="false",
        PYDANTIC_AI_NO_BANNER="1",
        PYDANTIC_AI_NO_VERSION_CHECK="1",
    )
