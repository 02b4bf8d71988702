"""Draws a waterfall in the terminal."""

from collections.abc import Iterator
from math import ceil

from rich.cells import cell_len
from rich.console import Console

from bagtag.cli import wording
from bagtag.cli.console import STYLES, Line, fit, wrapped
from bagtag.cli.waterfall import Axis, Row


def draw_waterfall(top: list[Row], axis: Axis, console: Console, *, folding: bool) -> Iterator[Line]:
    """A line for each row: its name, time, tokens and bar. With `folding`, long lists are shortened."""
    width = min(console.width, 160)
    rows = list(_flatten(top, max(width // 12, 3), _notable(top) if folding else None))
    labels = [_label(row, guide) for row, guide, _ in rows]
    usage = [f"{row.tokens.input:,}→{row.tokens.output:,}" if row.tokens else "" for row, _, _ in rows]
    usage_width = max(max(map(len, usage)), len("tokens")) + 2 if any(usage) and width >= 60 else 0
    # Names get the room that they need, short of a quarter, which is kept for the bars.
    room = width - 9 - usage_width
    longest = max(sum(cell_len(text) for text, _ in label) for label in labels)
    label_width = max(min(longest, room - (max(room // 4, 12) if width >= 50 else 0)), 8)
    bar_width = min(room - label_width - 2, 60)
    for (row, _, inner), label, used in zip(rows, labels, usage, strict=True):
        line = fit(label, label_width)
        line.append((f"{wording.duration(row.duration):>9}", "yellow" if row.kind == "wait" else ""))
        if usage_width:
            line.append((f"{used:>{usage_width}}", "dim"))
        if bar_width >= 8:
            line.append(
                ("  " + _bar(row, axis, bar_width), STYLES["failed" if row.state == "failed" else row.kind])
            )
        yield line
        if row.error:
            yield from wrapped(console, [(inner + ("│ " if row.children else "  "), "dim")], row.error, "red")
    if any(row.kind == "folded" for row, _, _ in rows):
        yield []
        yield from wrapped(
            console, [], "Add --all to see the folded spans, or --html FILE to browse them.", "dim"
        )


def _label(row: Row, guide: str) -> Line:
    style = {"run": "bold", "wait": "yellow", "folded": "dim"}.get(row.kind, "")
    line = [(guide, "dim"), (row.name, style)]
    if row.state:
        line.append((" " + wording.outcome(row.state), STYLES[row.state]))
    if row.notes:
        line.append(("  " + ", ".join(row.notes), "dim"))
    return line


def _bar(row: Row, axis: Axis, width: int) -> str:
    """Drawn in half cells, and never too short to see."""
    first = min(int(axis.place(row.start) * width * 2 + 0.5), width * 2 - 1)
    last = min(max(int(axis.place(row.end) * width * 2 + 0.5), first + 1), width * 2)
    cells = ceil(last / 2) - first // 2
    if row.kind in ("wait", "folded"):
        return " " * (first // 2) + "┄" * cells
    bar = ["━"] * cells
    if first % 2:
        bar[0] = "╺"
    if last % 2:
        bar[-1] = "╸"
    return " " * (first // 2) + "".join(bar)


def _flatten(top: list[Row], deepest: int, notable: set[Row] | None) -> Iterator[tuple[Row, str, str]]:
    """Each row, with the tree's lines to its left and those to the left of its children.

    Rows deeper than `deepest` are indented no further, and show their depth as a number.
    """
    stack = [(row, 0, "", "") for row in reversed(_fold(top, notable))]
    while stack:
        row, depth, guide, inner = stack.pop()
        yield row, guide, inner
        for i, child in enumerate(reversed(_fold(row.children, notable))):
            if depth >= deepest:
                stack.append((child, depth + 1, f"{inner}[{depth + 1}] ", inner))
            else:
                stack.append((child, depth + 1, inner + ("├ " if i else "└ "), inner + ("│ " if i else "  ")))


def _below(rows: list[Row]) -> list[Row]:
    """These rows and all under them, parents first."""
    found = list(rows)
    for row in found:
        found += row.children
    return found


def _notable(top: list[Row]) -> set[Row]:
    """The rows that are, or lead to, a failure or a pause."""
    notable: set[Row] = set()
    for row in reversed(_below(top)):
        if row.state or row.kind == "wait" or not notable.isdisjoint(row.children):
            notable.add(row)
    return notable


def _fold(rows: list[Row], notable: set[Row] | None) -> list[Row]:
    """Of a long list, keep both ends, the slowest row and the first notable ones."""
    if notable is None or len(rows) <= 12:
        return rows
    keep = {*rows[:4], *rows[-3:], max(rows, key=lambda row: row.duration)}
    keep.update([row for row in rows if row in notable][:20])
    shown: list[Row] = []
    hidden: list[Row] = []
    for row in rows:
        if row not in keep:
            hidden.append(row)
            continue
        if len(hidden) > 1:
            spans = [each for each in _below(hidden) if each.span]
            failed = sum(each.state == "failed" for each in spans)
            name = f"… {wording.count(len(spans), 'more span')}" + (f", {failed:,} failed" if failed else "")
            hidden = [Row("folded", name, hidden[0].start, max(each.end for each in hidden))]
        shown += [*hidden, row]
        hidden = []
    return shown
