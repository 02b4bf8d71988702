"""Runs the command that a command line names."""

import os
import sys
from argparse import Namespace

from bagtag import query
from bagtag.cli import questions
from bagtag.cli.console import showing_progress, tell
from bagtag.cli.parser import build_parser
from bagtag.cli.price_cache import remembering_rates

_QUESTIONS = {
    "show": questions.show,
    "find": questions.find,
    "usage": questions.usage,
    "forget": questions.forget,
}


def dispatch(arguments: list[str]) -> int:
    """Run a command, and return its exit code."""
    parser = build_parser()
    # The parser is kept away from another program's arguments, since it would drop a `--` among them.
    if arguments[:1] == ["run"] and arguments[1:] not in (["-h"], ["--help"]):
        command = arguments[2:] if arguments[1:2] == ["--"] else arguments[1:]
        if not command:
            parser.error("run needs a command, such as: bagtag run python app.py")
        options = Namespace(name="run", command=command, version=False)
    else:
        options = parser.parse_args(arguments)
    if not (options.version or options.name):
        parser.print_help()
        return 0
    if options.version or options.name not in _QUESTIONS:
        return _run_other(options)
    if "pydantic" not in sys.modules:
        # Prices are read with Pydantic, which would first import every plugin that is installed.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    try:
        with showing_progress(), remembering_rates():
            return _QUESTIONS[options.name](options)
    except (query.NotFoundError, query.BackendError, ValueError) as error:
        tell(str(error))
        return 1 if isinstance(error, query.NotFoundError) else 2


def _run_other(options: Namespace) -> int:
    """These commands load OpenTelemetry, which takes longer than answering a question does."""
    if options.version:
        from importlib.metadata import version

        print("bagtag", version("bagtag"))
    elif options.name == "run":
        from bagtag.cli import run

        run.main(options.command)
    elif options.name == "demo":
        from bagtag.cli.demo import tour

        tour.main()
    elif options.name == "feedback":
        from bagtag.cli import rating

        return rating.main(options)
    else:
        from bagtag.cli import doctor

        return doctor.main()
    return 0
