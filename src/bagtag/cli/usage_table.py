"""Draws usage in the terminal, with a bar for each row."""

from collections.abc import Sequence
from datetime import timedelta

from rich.cells import cell_len
from rich.console import Console

from bagtag.cli import wording
from bagtag.cli.console import Line, default_console, fit, wrapped, write
from bagtag.query import Usage

_LEAST_NEEDED_FIRST = ("P50", "CALLS", "OUT", "IN", "P95", "FAILED", "REQUESTS")
_NOT_FOR_TOOLS = ("IN", "OUT", "COST")
_SHORTEST_BAR, _LONGEST_BAR = 8, 30
_WIDEST_KEY = 40
_NOTHING = "–"  # noqa: RUF001


def measure(row: Usage, name: str) -> float | None:
    """The row's value for one of `--sort`'s choices."""
    if name == "tokens":
        return row.input_tokens + row.output_tokens
    value: float | None = getattr(row, name)
    return value


def print_usage(
    rows: Sequence[Usage],
    by: str,
    console: Console | None = None,
    *,
    limit: int = 20,
    bars_by: str | None = None,
) -> None:
    """Print the first `limit` rows, and a total of them all."""
    console = console or default_console()
    shown = rows[:limit]
    bars_by = bars_by or _usual_measure(rows, by)
    # A request may use several models, agents or tools, so those rows' requests cannot be added up.
    total = _total(rows, has_requests=by not in ("model", "agent", "tool"))
    decimals = wording.decimals_for(max(row.cost or 0 for row in shown))
    cells = [_cells(row, decimals) for row in (*shown, total)]
    keys = [wording.printable(row.key or f"(no {by})") for row in shown]

    title = "DAY (UTC)" if by == "day" else by.upper()
    key_width = min(max(map(cell_len, (*keys, title, "total"))), _WIDEST_KEY, console.width // 2)
    widths = {name: max(len(name), *(len(row[name]) for row in cells)) for name in cells[0]}
    for name in _NOT_FOR_TOOLS if by == "tool" else ():
        del widths[name]

    def room_for_bars() -> int:
        return console.width - key_width - sum(width + 2 for width in widths.values()) - 2

    for name in _LEAST_NEEDED_FIRST:
        if room_for_bars() < _SHORTEST_BAR and name != bars_by.upper():
            widths.pop(name, None)
    bars = _bars(shown, bars_by, max(min(room_for_bars(), _LONGEST_BAR), 1))

    def line(key: str, row: dict[str, str], style: str) -> Line:
        pieces = fit([(key, style or "bold")], key_width)
        for name, width in widths.items():
            is_failure = name == "FAILED" and row[name] != "0"
            pieces.append((f"  {row[name]:>{width}}", style or ("red" if is_failure else "")))
        return pieces

    lines = [[*line(title, {name: name for name in widths}, "dim"), (f"  {bars_by}", "dim")]]
    for key, row, bar in zip(keys, cells, bars, strict=False):
        lines.append([*line(key, row, ""), ("  ", ""), bar])
    if len(rows) > limit:
        lines.append([(f"… and {len(rows) - limit:,} more; raise --limit to see them", "dim")])
    if len(rows) > 1:
        lines.append(line("total", cells[-1], "dim"))
    if total.unpriced_calls:
        lines += [[], *wrapped(console, [("* ", "dim")], _about_unpriced(rows, total, by), "dim")]
    write(console, lines)


def _usual_measure(rows: Sequence[Usage], by: str) -> str:
    if by == "tool":
        return "p95"
    for name in ("cost", "tokens"):
        if any(measure(row, name) for row in rows):
            return name
    return "requests"


def _total(rows: Sequence[Usage], has_requests: bool) -> Usage:
    costs = [row.cost for row in rows if row.cost is not None]
    return Usage(
        key=None,
        requests=sum(row.requests for row in rows) if has_requests else 0,
        failed=sum(row.failed for row in rows),
        calls=sum(row.calls for row in rows),
        input_tokens=sum(row.input_tokens for row in rows),
        output_tokens=sum(row.output_tokens for row in rows),
        cost=sum(costs) if costs else None,
        unpriced_calls=sum(row.unpriced_calls for row in rows),
        p50=None,
        p95=None,
    )


def _cells(row: Usage, decimals: int) -> dict[str, str]:
    if row.cost is not None:
        cost = wording.dollars(row.cost, decimals)
    else:
        cost = "no price" if row.unpriced_calls else _NOTHING
    return {
        "REQUESTS": f"{row.requests:,}" if row.requests else "",
        "FAILED": f"{row.failed:,}",
        "CALLS": f"{row.calls:,}",
        "IN": f"{row.input_tokens:,}",
        "OUT": f"{row.output_tokens:,}",
        "COST": f"*{cost}" if row.unpriced_calls and row.cost is not None else cost,
        "P50": "" if row.p50 is None else wording.duration(timedelta(seconds=row.p50)),
        "P95": "" if row.p95 is None else wording.duration(timedelta(seconds=row.p95)),
    }


def _bars(rows: Sequence[Usage], name: str, width: int) -> list[tuple[str, str]]:
    """Drawn in half cells. A row with nothing to measure gets a faint stub."""
    values = [measure(row, name) or 0 for row in rows]
    bars = []
    for value in values:
        if value:
            halves = max(round(value / max(values) * width * 2), 1)
            bars.append(("━" * (halves // 2) + "╸" * (halves % 2), "red" if name == "failed" else "magenta"))
        else:
            bars.append(("╸", "dim"))
    return bars


def _about_unpriced(rows: Sequence[Usage], total: Usage, by: str) -> str:
    text = f"The cost leaves out {wording.count(total.unpriced_calls, 'call')} with no price"
    if by != "model":
        return f"{text}; --by model shows which."
    models = [wording.printable(row.key or "an unnamed model") for row in rows if row.unpriced_calls]
    return f"{text}, or no token count: {wording.some(models)}."
