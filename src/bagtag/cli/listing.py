"""Draws a list of requests in the terminal."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console

from bagtag.cli import wording
from bagtag.cli.terminal import STYLES, Line, default_console, fit, write
from bagtag.query import Summary

_LEAST_NEEDED_FIRST = ("TAGS", "SESSION", "AGENT", "TOKENS", "TIME", "STARTED")
_NUMBERS = ("TIME", "TOKENS")


def _cells(request: Summary) -> dict[str, str]:
    used = request.input_tokens + request.output_tokens
    cells = {
        "REQUEST": request.request_id,
        "STARTED": f"{request.start.astimezone():%b %d %H:%M:%S}",
        "USER": request.user_id,
        "SESSION": request.session_id,
        "AGENT": request.agent_id,
        "OUTCOME": wording.outcome(request.outcome),
        "TIME": wording.duration(request.duration),
        "TOKENS": f"{used:,}" if used else None,
        "TAGS": ", ".join(request.tags),
    }
    return {name: wording.printable(text or "") for name, text in cells.items()}


def print_requests(requests: Sequence[Summary], console: Console | None = None) -> None:
    """Print a line for each request. A narrow terminal loses columns, but a request id is never cut."""
    console = console or default_console()
    rows = [_cells(request) for request in requests]
    widths = {}
    for name in rows[0] if rows else ():
        if longest := max(cell_len(row[name]) for row in rows):
            widths[name] = max(longest if name == "REQUEST" else min(longest, 40), len(name))
    for name in _LEAST_NEEDED_FIRST:
        if console.is_terminal and sum(widths.values()) + 2 * (len(widths) - 1) > console.width:
            widths.pop(name, None)

    def line(cells: dict[str, str], styles: dict[str, str]) -> Line:
        pieces = []
        for name, width in widths.items():
            text = cells[name].rjust(width) if name in _NUMBERS else cells[name]
            pieces += [*fit([(text, styles.get(name, ""))], width), ("  ", "")]
        while pieces and not pieces[-1][0].strip():
            pieces.pop()
        return pieces

    lines = [line({name: name for name in widths}, dict.fromkeys(widths, "dim"))]
    for request, row in zip(requests, rows, strict=True):
        lines.append(line(row, {"REQUEST": "bold", "OUTCOME": STYLES.get(request.outcome, "")}))
    write(console, lines)
