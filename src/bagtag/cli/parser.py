"""The commands and their options."""

from argparse import REMAINDER, ArgumentParser

SORTS = ("cost", "tokens", "requests", "calls", "failed", "p50", "p95")


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="bagtag", description="Which request, user and session caused this?")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="name", title="commands", metavar="COMMAND")

    def command(name: str, purpose: str, usage: str | None = None) -> ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, usage=usage)

    command("demo", "run real agents on scripted models, and show what they recorded")

    run = command("run", "run a program with tracing set up, workers included", "bagtag run COMMAND...")
    run.add_argument("command", nargs=REMAINDER, metavar="COMMAND", help="such as: python app.py")

    show = command("show", "show who asked, what was said, what ran and what it cost")
    show.add_argument(
        "request_id",
        metavar="ID",
        nargs="?",
        help="a request id, its start, or a trace id (the latest request)",
    )
    show.add_argument("--session", metavar="ID", help="show this session's whole conversation")
    show.add_argument("--content", action="store_true", help="add what went in and out of every step")
    show.add_argument("--all", action="store_true", help="fold and shorten nothing")
    show.add_argument("--html", metavar="FILE", help="write one self-contained page")
    _add_source(show)

    find = command("find", "list requests, newest first")
    _add_filters(find)
    find.add_argument("-n", "--limit", metavar="N", type=int, default=20, help="at most this many (20)")
    find.add_argument("-f", "--follow", action="store_true", help="go on listing requests as they arrive")
    _add_source(find)

    usage = command("usage", "add up requests, failures, tokens, cost and times")
    usage.add_argument(
        "--by",
        metavar="KEY",
        default="model",
        help="tenant, user, session, agent, model (default), tool or day",
    )
    _add_filters(usage)
    usage.add_argument(
        "--sort", type=str.lower, choices=SORTS, help="order the rows and draw the bars by this"
    )
    usage.add_argument(
        "-n", "--limit", metavar="N", type=int, help="at most this many rows (20; all in JSON)"
    )
    _add_source(usage)

    feedback = command("feedback", "rate a request")
    feedback.add_argument("request_id", metavar="REQUEST_ID")
    feedback.add_argument("rating", metavar="NAME=VALUE", help="such as helpful=false, stars=4 or tone=rude")
    feedback.add_argument("--comment", metavar="TEXT")
    feedback.add_argument("--user", metavar="ID", help="whose request it is, if several have used its id")
    feedback.add_argument("--json", action="store_true", help="print JSON")

    forget = command("forget", "erase requests from the local store, for good")
    forget.add_argument("--user", metavar="ID", help="of this user")
    forget.add_argument("--tenant", metavar="T", help="of this tenant")
    forget.add_argument("--before", metavar="WHEN", nargs="+", help="last active before, such as 30 days")
    forget.add_argument("-y", "--yes", action="store_true", help="do not ask first")
    _add_source(forget, "only local")

    command("doctor", "check what is instrumented and where spans go, and say what to fix")
    return parser


def _add_filters(command: ArgumentParser) -> None:
    group = command.add_argument_group("filters", "A request must meet all that are given.")
    group.add_argument("--user", metavar="ID", help="of this user")
    group.add_argument("--session", metavar="ID", help="in this session")
    group.add_argument("--tenant", metavar="T", help="of this tenant")
    group.add_argument("--agent", metavar="ID", help="in which this agent ran")
    group.add_argument("--thread", metavar="ID", help="on this thread")
    group.add_argument("--tag", action="append", default=[], help="with this tag; repeatable")
    group.add_argument(
        "--meta", metavar="KEY=VALUE", action="append", default=[], help="with this metadata; repeatable"
    )
    group.add_argument(
        "--feedback", metavar="NAME=VALUE", action="append", default=[], help="rated so; repeatable"
    )
    group.add_argument("--failed", action="store_true", help="that failed")
    group.add_argument("--outcome", help="completed, failed, cancelled, interrupted, resumed or unfinished")
    group.add_argument("--since", metavar="WHEN", nargs="+", help="such as 2h, 3 days, yesterday, 2027-01-31")
    group.add_argument("--until", metavar="WHEN", nargs="+", help="that began before this time")


def _add_source(
    command: ArgumentParser, choices: str = "local (default), clickhouse, jaeger or langfuse"
) -> None:
    command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument("--from", dest="source", metavar="WHERE", default="local", help=choices)
    command.add_argument("--url", help="the back end's address, or the local store's path")
