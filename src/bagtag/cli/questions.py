"""The commands that read the recorded requests, and the one that erases them. Each returns its exit code."""

import json
import os
import sys
from argparse import Namespace
from importlib import import_module

from bagtag import query
from bagtag.cli import as_json, wording
from bagtag.cli.console import default_console, end_progress, tell
from bagtag.cli.listing import Listing, print_requests
from bagtag.cli.terminal import print_session, print_story
from bagtag.cli.usage_table import measure, print_usage
from bagtag.query.filters import Conditions, search_filters, usage_key
from bagtag.query.following import follow
from bagtag.query.reader import opened

_USAGE_ROWS = 20

_NOT_REACHED = (
    "spans that were sent to Langfuse, a collector or another back end",
    "other machines' stores, backups, and pages or JSON that `bagtag show` wrote",
    "your own checkpoints and logs",
    "requests that are still running, whose spans are not written yet",
)


def show(options: Namespace) -> int:
    where = {"source": options.source, "url": options.url}
    found: query.Story | query.Session
    if options.session is None:
        found = query.lookup(options.request_id, **where)
    elif options.request_id is None:
        found = query.session(options.session, **where)
    else:
        raise ValueError("Give a request's id or --session, not both")

    if options.html:
        _write_page(found, os.path.expanduser(options.html))
    if options.json:
        _print(as_json.story_json(found) if isinstance(found, query.Story) else as_json.session_json(found))
    if options.json or options.html:
        for warning in wording.warnings(found):
            tell(warning)
    elif isinstance(found, query.Story):
        print_story(found, everything=options.all, content=options.content)
    else:
        print_session(found, everything=options.all, content=options.content)
    return 0


def _write_page(found: query.Story | query.Session, path: str) -> None:
    # Only the page needs Jinja, whose import would double the time that `show` takes.
    page = import_module("bagtag.cli.page").render_page(found).encode(errors="backslashreplace")
    try:
        # The page holds what the store holds, so it starts out as private as the store.
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(page)
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}") from error
    tell(f"Wrote {path}")


def find(options: Namespace) -> int:
    if options.follow:
        return _follow(options)
    found = query.search(**_conditions(options), limit=options.limit, source=options.source, url=options.url)
    if options.json:
        _print(as_json.requests_json(found))
    elif found:
        print_requests(found)
    if not found:
        raise query.NotFoundError(f"No matching request in {found.where}")
    if len(found) == options.limit:
        tell(f"These are the latest {options.limit}. There may be more: raise --limit.")
    return 0


def _follow(options: Namespace) -> int:
    filters = search_filters(_conditions(options), options.limit)
    listing = Listing(default_console())
    for look, found in enumerate(follow(filters, options.source, options.url)):
        if look == 0:
            tell("Watching for requests. Press Ctrl+C to stop.")
        if options.json:
            for summary in found:
                _print(as_json.request_line(summary))
        else:
            listing.add(found)
        end_progress()
        sys.stdout.flush()
    return 0


def usage(options: Namespace) -> int:
    if options.limit is not None and options.limit < 1:
        raise ValueError(f"The limit is {options.limit}; it must be at least 1")
    by = usage_key(options.by)
    rows = query.usage(by, **_conditions(options), source=options.source, url=options.url)
    if options.sort:
        rows.sort(key=lambda row: measure(row, options.sort) or 0, reverse=True)
    if options.json:
        _print(as_json.usage_json(rows[: options.limit]))
    elif rows:
        limit = options.limit or (len(rows) if by == "day" else _USAGE_ROWS)
        print_usage(rows, by, limit=limit, bars_by=options.sort)
    if not rows:
        with opened(options.source, options.url) as reader:
            what = {"model": "model call", "tool": "tool call", "agent": "run"}.get(by, "request")
            raise query.NotFoundError(f"No matching {what} in {reader.where}")
    return 0


def forget(options: Namespace) -> int:
    if options.source.strip().lower() != "local":
        raise ValueError(
            f"bagtag erases only from the local store; use {options.source}'s own tools for its data"
        )
    if options.user is None and options.tenant is None and options.before is None:
        raise ValueError("Say what to forget, with --user ID, --tenant T or --before WHEN")
    subject = {"user_id": options.user, "tenant": options.tenant, "before": _when(options.before)}
    with opened("local", options.url) as reader:
        where = reader.where
    if not options.yes:
        count = query.forget(**subject, url=options.url, dry_run=True)
        if count and not _agrees(f"Erase {wording.count(count, 'request')} from {where}, for good? [y/N] "):
            tell("Nothing was erased. To erase without being asked, add --yes.")
            return 2
    count = query.forget(**subject, url=options.url)
    if options.json:
        _print(json.dumps({"requests": count, "not_reached": _NOT_REACHED}, indent=2))
    else:
        done = f"Erased {wording.count(count, 'request')} from" if count else "No matching request in"
        _print(wording.printable(f"{done} {where}"))
        _print("\n  - ".join(("This did not reach:", *_NOT_REACHED)))
    return 0


def _agrees(question: str) -> bool:
    end_progress()
    print(wording.printable(question), end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not sys.stdin.isatty():
        print(file=sys.stderr)
    return answer.strip().lower() in ("y", "yes")


def _print(text: str) -> None:
    end_progress()
    print(text)


def _conditions(options: Namespace) -> Conditions:
    return Conditions(
        user_id=options.user,
        session_id=options.session,
        tenant=options.tenant,
        agent_id=options.agent,
        thread_id=options.thread,
        tags=options.tag,
        metadata=pairs("--meta", options.meta, "KEY=VALUE, such as tenant=acme"),
        failed=options.failed,
        outcome=options.outcome,
        feedback=pairs("--feedback", options.feedback, "NAME=VALUE, such as helpful=false"),
        since=_when(options.since),
        until=_when(options.until),
    )


def _when(words: list[str] | None) -> str | None:
    return None if words is None else " ".join(words)


def pairs(option: str, typed: list[str], form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in typed:
        key, equals, value = map(str.strip, text.partition("="))
        if not equals:
            raise ValueError(f"{option} {text!r} has no '='; write {form}")
        if found.setdefault(key, value) != value:
            raise ValueError(f"{option} gives {key!r} two values; search for one at a time")
    return found
