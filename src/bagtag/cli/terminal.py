"""Draws a story in the terminal."""

from collections.abc import Iterator
from math import ceil

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from bagtag import env
from bagtag.cli import wording
from bagtag.cli.waterfall import Axis, Row, lay_out
from bagtag.query import Story

STYLES = {
    "run": "blue",
    "node": "cyan",
    "model": "magenta",
    "tool": "green",
    "retrieval": "green",
    "other": "dim",
    "wait": "yellow",
    "folded": "dim",
    "completed": "green",
    "resumed": "green",
    "failed": "red",
    "interrupted": "yellow",
    "unfinished": "yellow",
    "cancelled": "dim",
}
FOLD_OVER = 150
"""A story with more spans than this has its long lists folded."""

_ASCII = str.maketrans("│├└─━╸╺┄…✓✗‖→–", "||`-===.~+x=>-")  # noqa: RUF001

Line = list[tuple[str, str]]
"""Pieces of text, each with its style. Rich never sees the text as markup."""


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which here means that nothing matched.


def default_console() -> Console:
    console = _Console()
    if not console.is_terminal and console.width == 80 and not env.text("COLUMNS"):
        console.width = 120  # Rich's guess for a pipe would cut names short for no reason.
    return console


def write(console: Console, lines: list[Line]) -> None:
    """Print lines as they are, in characters that the console's encoding has."""
    segments = []
    for line in lines:
        for text, style in line:
            if not console.encoding.startswith("utf"):
                text = (
                    text.translate(_ASCII)
                    .encode(console.encoding, "backslashreplace")
                    .decode(console.encoding)
                )
            segments.append(Segment(text, Style.parse(style) if style else None))
        segments.append(Segment.line())
    console.print(Segments(segments), crop=False)


def fit(line: Line, width: int) -> Line:
    """The line padded or cut to exactly `width` cells."""
    fitted = []
    spare = width - sum(cell_len(text) for text, _ in line)
    if spare >= 0:
        return [*line, (" " * spare, "")]
    for text, style in line:
        if cell_len(text) >= width:
            fitted.append((set_cell_size(text, max(width - 1, 0)) + "…", style))
            break
        fitted.append((text, style))
        width -= cell_len(text)
    return fitted


def print_story(story: Story, console: Console | None = None, *, everything: bool = False) -> None:
    """Print who, outcome, time and tokens, and then the waterfall."""
    console = console or default_console()
    rows, axis = lay_out(story)
    folding = not everything and len(story.spans) > FOLD_OVER
    write(console, [*_heading(story, console), [], *_waterfall(rows, axis, console, folding)])


def _wrapped(console: Console, lead: Line, text: str, style: str) -> Iterator[Line]:
    """`text` after `lead`, going on under itself for a few lines."""
    indent = sum(cell_len(piece) for piece, _ in lead)
    width = max(console.width - indent, 10)
    most = max(5 * width, 400)
    for line in Text(text if len(text) <= most else text[:most] + "…").wrap(console, width):
        yield [*lead, (line.plain.rstrip(), style)]
        lead = [("".join(c if c == "│" else " " for c in piece), look) for piece, look in lead]


def _heading(story: Story, console: Console) -> Iterator[Line]:
    word = story.summary.outcome
    yield [
        (wording.printable(story.request_id), "bold"),
        ("  ", ""),
        (wording.printable(wording.outcome(word)), f"bold {STYLES.get(word, '')}"),
    ]
    for warning in wording.warnings(story):
        yield from _wrapped(console, [("! ", "bold yellow")], warning, "yellow")
    for name, text in wording.facts(story).items():
        style = {"user": "bold", "error": "red"}.get(name, "")
        yield from _wrapped(console, [(f"{name:<10}", "dim")], text, style)


def _waterfall(top: list[Row], axis: Axis, console: Console, folding: bool) -> Iterator[Line]:
    width = min(console.width, 160)
    rows = list(_flatten(top, max(width // 12, 3), _notable(top) if folding else None))
    labels = [_label(row, guide) for row, guide, _ in rows]
    usage = [f"{row.tokens.input:,}→{row.tokens.output:,}" if row.tokens else "" for row, _, _ in rows]
    usage_width = max(max(map(len, usage)), len("tokens")) + 2 if any(usage) and width >= 60 else 0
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
            yield from _wrapped(
                console, [(inner + ("│ " if row.children else "  "), "dim")], row.error, "red"
            )
    if any(row.kind == "folded" for row, _, _ in rows):
        yield []
        yield from _wrapped(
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
    """Each row with the lines that lead to it and those that go on under it. Past `deepest`, a number."""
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
