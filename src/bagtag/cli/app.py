"""The commands and their options. Each imports what it needs when it runs, to start quickly."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from bagtag import query
from bagtag.cli import wording
from bagtag.cli.as_json import requests_json, story_json

app = typer.Typer(
    help="Which request, user and session caused this?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[str, typer.Option("--from", metavar="local|jaeger|langfuse", help="Where to look.")]
Url = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="The back end's address, or the local store's path."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _tell(message: str) -> None:
    print(wording.printable(message), file=sys.stderr)


def _fail(message: str, code: int) -> NoReturn:
    _tell(message)
    raise typer.Exit(code)


@contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except query.NotFoundError as error:
        _fail(str(error), 1)
    except (query.BackendError, ValueError) as error:
        _fail(str(error), 2)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("bagtag", version("bagtag"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo() -> None:
    """Run real agents on scripted models, and show what they recorded."""
    from bagtag.cli.demo import main

    main()


@app.command(context_settings={"allow_interspersed_args": False})
def run(command: Annotated[list[str], typer.Argument(metavar="COMMAND...")]) -> None:
    """Run a program with tracing set up, worker processes included."""
    from bagtag.cli.run import main

    main(command)


@app.command()
def show(
    request_id: Annotated[str, typer.Argument(metavar="REQUEST_ID")],
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one self-contained page.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Fold nothing away in a long waterfall.")] = False,
    source: Source = "local",
    url: Url = None,
) -> None:
    """Show who asked, what ran and how long it took."""
    with _asking():
        story = query.lookup(request_id, source=source, url=url)
    if html is not None:
        from bagtag.cli.page import render_page

        try:
            # The page holds what the store holds, so it starts as private as the store.
            with open(
                html.expanduser(), "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
            ) as file:
                file.write(render_page(story).encode(errors="backslashreplace"))
        except OSError as error:
            _fail(f"Cannot write {html}: {error.strerror}", 2)
        _tell(f"Wrote {html}")
    if as_json:
        print(story_json(story))
    if as_json or html is not None:
        for warning in wording.warnings(story):
            _tell(warning)
    else:
        from bagtag.cli.terminal import print_story

        print_story(story, everything=everything)


@app.command()
def find(
    user: Annotated[str | None, typer.Option(metavar="ID", help="Only this user's.")] = None,
    session: Annotated[str | None, typer.Option(metavar="ID", help="Only this session's.")] = None,
    tag: Annotated[
        list[str] | None, typer.Option("--tag", metavar="TAG", help="With this tag. Repeatable.")
    ] = None,
    meta: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="With this metadata. Repeatable.")
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only those that failed.")] = False,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Such as 2h, '3 days', yesterday or 2027-01-31.")
    ] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", metavar="N", help="List at most this many.")] = 20,
    as_json: AsJson = False,
    source: Source = "local",
    url: Url = None,
) -> None:
    """List requests, newest first."""
    with _asking():
        found = query.search(
            user_id=user,
            session_id=session,
            tags=tag or (),
            metadata=_pairs(meta or []),
            failed=failed,
            since=since,
            limit=limit,
            source=source,
            url=url,
        )
    if as_json:
        print(requests_json(found))
    elif found:
        from bagtag.cli.listing import print_requests

        print_requests(found)
    if not found:
        _fail(f"No matching request in {found.where}", 1)
    if len(found) == limit:
        _tell(f"These are the latest {limit}. There may be more: raise --limit.")


def _pairs(typed: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in typed:
        key, equals, value = map(str.strip, text.partition("="))
        if not equals:
            raise ValueError(f"--meta {text!r} has no '='; write KEY=VALUE, such as tenant=acme")
        if pairs.setdefault(key, value) != value:
            raise ValueError(f"--meta gives {key!r} two values; search for one at a time")
    return pairs


@app.command()
def doctor() -> None:
    """Check what is instrumented and where spans go, and say what to fix."""
    from bagtag.cli.doctor import main

    raise typer.Exit(main())
