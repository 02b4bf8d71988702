"""Draws a list of requests in the terminal."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console

from bagtag.cli import wording
from bagtag.cli.console import STYLES, Line, default_console, fit, write
from bagtag.query import Summary

_LEAST_NEEDED_FIRST = ("TAGS", "SESSION", "AGENT", "TOKENS", "TIME", "STARTED", "FEEDBACK")
_NUMBERS = ("TIME", "TOKENS")
_WIDEST = 40


def print_requests(requests: Sequence[Summary], console: Console | None = None) -> None:
    """Print a line for each request. A narrow terminal loses columns, but a request id is never cut."""
    Listing(console or default_console()).add(requests)


class Listing:
    """A table that rows can be added to. Its heading is printed again whenever its columns change."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._longest: dict[str, int] = {}
        self._widths: dict[str, int] = {}

    def add(self, requests: Sequence[Summary]) -> None:
        rows = [_cells(request) for request in requests]
        lines = []
        widths = self._widths_with(rows)
        if widths != self._widths:
            self._widths = widths
            lines.append(self._line({name: name for name in widths}, dict.fromkeys(widths, "dim")))
        for request, row in zip(requests, rows, strict=True):
            line = self._line(row, {"REQUEST": "bold", "OUTCOME": STYLES.get(request.outcome, "")})
            if not request.error:
                lines.append(line)
            elif self._console.is_terminal:
                lines += (
                    line,
                    fit([("└ ", "dim"), (wording.one_line(request.error), "red")], self._console.width),
                )
            else:
                # In a pipe each request keeps to one line, for `grep` and `wc`.
                lines.append([*line, (wording.shortened(wording.one_line(request.error), 300), "")])
        if lines:
            write(self._console, lines)

    def _widths_with(self, rows: list[dict[str, str]]) -> dict[str, int]:
        for row in rows:
            for name, text in row.items():
                self._longest[name] = max(self._longest.get(name, 0), cell_len(text))
        widths = {}
        for name, longest in self._longest.items():
            if longest:
                widths[name] = max(longest if name == "REQUEST" else min(longest, _WIDEST), len(name))
        for name in _LEAST_NEEDED_FIRST:
            if (
                self._console.is_terminal
                and sum(widths.values()) + 2 * (len(widths) - 1) > self._console.width
            ):
                widths.pop(name, None)
        return widths

    def _line(self, cells: dict[str, str], styles: dict[str, str]) -> Line:
        pieces = []
        for name, width in self._widths.items():
            text = cells[name].rjust(width) if name in _NUMBERS else cells[name]
            pieces += [*fit([(text, styles.get(name, ""))], width), ("  ", "")]
        return pieces


def _cells(request: Summary) -> dict[str, str]:
    used = request.input_tokens + request.output_tokens
    cells = {
        "REQUEST": request.request_id,
        "STARTED": f"{request.start.astimezone():%b %d %H:%M:%S}",
        "USER": request.user_id,
        "SESSION": request.session_id,
        "AGENT": request.agent_id,
        "OUTCOME": wording.outcome(request.outcome, request.http_status),
        "TIME": wording.duration(request.duration),
        "TOKENS": f"{used:,}" if used else None,
        "FEEDBACK": ", ".join(map(wording.rating, request.feedback)),
        "TAGS": ", ".join(request.tags),
    }
    return {name: wording.printable(text or "") for name, text in cells.items()}
