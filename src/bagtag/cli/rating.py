"""`bagtag feedback`: rates a request, by way of the destinations that the environment names."""

import json
import math
from argparse import Namespace
from contextlib import nullcontext, suppress

import bagtag
from bagtag.cli import wording
from bagtag.cli.console import tell
from bagtag.cli.questions import pairs
from bagtag.query.filters import optional


def main(options: Namespace) -> int:
    try:
        [(name, typed)] = pairs("The rating", [options.rating], "NAME=VALUE, such as helpful=false").items()
        value, user_id = _value(typed), optional("user id", options.user)
        bagtag.setup()
        with nullcontext() if user_id is None else bagtag.request(user_id=user_id):
            bagtag.feedback(options.request_id, name, value, options.comment)
    except ValueError as error:
        tell(str(error))
        return 2
    if not bagtag.flush():
        tell("The feedback was not recorded.")
        return 1
    request_id = options.request_id.strip()
    if options.json:
        print(
            json.dumps({"request_id": request_id, "name": name, "value": value, "comment": options.comment})
        )
    else:
        print(wording.printable(f"Rated {request_id}: {name}={typed}"))
    return 0


def _value(typed: str) -> bool | float | str:
    if typed.lower() in ("true", "false"):
        return typed.lower() == "true"
    with suppress(ValueError):
        return int(typed)
    with suppress(ValueError):
        if math.isfinite(float(typed)):
            return float(typed)
    return typed
