"""`bagtag demo`: real agents on scripted models, and then what they left in the local store."""

import os
import sys
from datetime import UTC, datetime
from importlib.util import find_spec

_NEEDS = ("pydantic_ai", "langchain", "langgraph", "deepagents")


def main() -> None:
    from rich.console import Console

    import bagtag
    from bagtag import query
    from bagtag.cli.listing import print_requests
    from bagtag.cli.terminal import print_story
    from bagtag.settings import Settings

    if missing := [name for name in _NEEDS if find_spec(name) is None]:
        sys.exit(
            f"The demo needs {', '.join(missing)}: install bagtag with its `demo` extra, as bagtag[demo]."
        )
    _stay_on_this_machine(str(Settings().local_store.path))
    console, began = Console(highlight=False), datetime.now(UTC)
    console.print("Running real agents on scripted models, with no keys and no network.", style="dim")
    from bagtag.cli.demo.stories import STORIES

    STORIES[0]("warm-up")  # Untraced. Its first run is mostly PydanticAI's own imports.
    bagtag.setup()
    suffix = os.urandom(2).hex()  # Each demo's requests are new ones.
    told = [(story.__doc__, story(f"{story.__name__}-{suffix}")) for story in STORIES]
    if not bagtag.flush():
        sys.exit(
            f"The spans could not be written to {Settings().local_store.path}; set BAGTAG_DB to another file."
        )
    for title, request_id in told:
        console.print()
        console.rule(title or "", align="left", style="dim")
        console.print(f"$ bagtag show {request_id}\n", style="bold")
        print_story(query.lookup(request_id), console=console)
    console.print()
    console.rule("Who asked for what", align="left", style="dim")
    console.print("$ bagtag find --tag demo --since 1m\n", style="bold")
    print_requests(query.search(tags=["demo"], since=began), console=console)


def _stay_on_this_machine(store: str) -> None:
    for name in list(os.environ):
        if name.startswith(("OTEL_", "LANGFUSE_", "LANGSMITH_", "LANGCHAIN_", "LOGFIRE_")):
            del os.environ[name]
    os.environ.update(
        BAGTAG_DB=store,
        OTEL_SERVICE_NAME="demo",
        LANGSMITH_TRACING="false",
        PYDANTIC_AI_NO_BANNER="1",
        PYDANTIC_AI_NO_VERSION_CHECK="1",
    )
