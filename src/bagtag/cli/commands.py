"""The commands and their options. Each imports what it needs when it runs, so that all start quickly."""

import os
import sys
from argparse import REMAINDER, ArgumentParser, Namespace

from bagtag import query
from bagtag.cli import wording
from bagtag.cli.as_json import requests_json, story_json


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="bagtag", description="Which request, user and session caused this?")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="name", title="commands", metavar="COMMAND")

    def command(name: str, purpose: str, usage: str | None = None) -> ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, usage=usage)

    command("demo", "run real agents on scripted models, and show what they recorded")

    run = command("run", "run a program with tracing set up, workers included", "bagtag run COMMAND...")
    run.add_argument("command", nargs=REMAINDER, metavar="COMMAND", help="such as: python app.py")

    show = command("show", "show who asked, what ran and how long it took")
    show.add_argument("request_id", metavar="REQUEST_ID")
    show.add_argument("--all", action="store_true", help="fold nothing away in a long waterfall")
    show.add_argument("--html", metavar="FILE", help="write one self-contained page")

    find = command("find", "list requests, newest first")
    find.add_argument("--user", metavar="ID", help="of this user")
    find.add_argument("--session", metavar="ID", help="in this session")
    find.add_argument("--tag", action="append", default=[], help="with this tag; repeatable")
    find.add_argument("--meta", metavar="KEY=VALUE", action="append", default=[], help="repeatable")
    find.add_argument("--failed", action="store_true", help="that failed")
    find.add_argument("--since", metavar="WHEN", nargs="+", help="such as 2h, 3 days, yesterday, 2027-01-31")
    find.add_argument("-n", "--limit", metavar="N", type=int, default=20, help="at most this many (20)")

    for reading in (show, find):
        reading.add_argument("--json", action="store_true", help="print JSON")
        reading.add_argument(
            "--from",
            dest="source",
            metavar="WHERE",
            default="local",
            help="local (default), jaeger or langfuse",
        )
        reading.add_argument("--url", help="the back end's address, or the local store's path")

    command("doctor", "check what is instrumented and where spans go, and say what to fix")
    return parser


def dispatch(arguments: list[str]) -> int:
    """Run a command, and return its exit code."""
    parser = _parser()
    # The parser is kept away from another program's arguments, since it would drop a `--` among them.
    if arguments[:1] == ["run"] and arguments[1:] not in (["-h"], ["--help"]):
        command = arguments[2:] if arguments[1:2] == ["--"] else arguments[1:]
        if not command:
            parser.error("run needs a command, such as: bagtag run python app.py")
        from bagtag.cli import run

        run.main(command)
        return 0
    options = parser.parse_args(arguments)
    if options.version:
        from importlib.metadata import version

        print("bagtag", version("bagtag"))
    elif options.name == "demo":
        from bagtag.cli import demo

        demo.main()
    elif options.name == "doctor":
        from bagtag.cli import doctor

        return doctor.main()
    elif options.name in ("show", "find"):
        try:
            (_show if options.name == "show" else _find)(options)
        except (query.NotFoundError, query.BackendError, ValueError) as error:
            _tell(str(error))
            return 1 if isinstance(error, query.NotFoundError) else 2
    else:
        parser.print_help()
    return 0


def _tell(message: str) -> None:
    sys.stdout.flush()
    print(wording.printable(message), file=sys.stderr)


def _show(options: Namespace) -> None:
    story = query.lookup(options.request_id, source=options.source, url=options.url)
    if not (options.json or options.html):
        from bagtag.cli.terminal import print_story

        print_story(story, everything=options.all)
        return
    if options.html:
        _write_page(story, os.path.expanduser(options.html))
    if options.json:
        print(story_json(story))
    for warning in wording.warnings(story):
        _tell(warning)


def _write_page(story: query.Story, path: str) -> None:
    from bagtag.cli.page import render_page

    page = render_page(story).encode(errors="backslashreplace")
    try:
        # The page holds what the store holds, so it starts out as private as the store.
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(page)
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}") from error
    _tell(f"Wrote {path}")


def _find(options: Namespace) -> None:
    found = query.search(
        user_id=options.user,
        session_id=options.session,
        tags=options.tag,
        metadata=_pairs(options.meta),
        failed=options.failed,
        since=options.since and " ".join(options.since),
        limit=options.limit,
        source=options.source,
        url=options.url,
    )
    if options.json:
        print(requests_json(found))
    elif found:
        from bagtag.cli.listing import print_requests

        print_requests(found)
    if not found:
        raise query.NotFoundError(f"No matching request in {found.where}")
    if len(found) == options.limit:
        _tell(f"These are the latest {options.limit}. There may be more: raise --limit.")


def _pairs(typed: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in typed:
        key, equals, value = map(str.strip, text.partition("="))
        if not equals:
            raise ValueError(f"--meta {text!r} has no '='; write KEY=VALUE, such as tenant=acme")
        if pairs.setdefault(key, value) != value:
            raise ValueError(f"--meta gives {key!r} two values; search for one at a time")
    return pairs
