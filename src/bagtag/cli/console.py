"""Writing to the terminal: styled lines in which text stays text, messages, and progress."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from bagtag.cli import wording
from bagtag.query import progress
from bagtag.settings import Environment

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
"""For each kind of row, and each outcome."""

_ASCII = str.maketrans("│├└─━╸╺┄…✓✗‖→–", "||`-===.~+x=>-")  # noqa: RUF001

Line = list[tuple[str, str]]
"""Pieces of text, each with its style. Rich never sees the text as markup."""


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which here means that nothing matched.


def default_console() -> Console:
    console = _Console()
    if not console.is_terminal and console.width == 80 and not Environment().text("COLUMNS"):
        console.width = 120  # Rich's guess for a pipe would cut names short for no reason.
    return console


def write(console: Console, lines: Iterable[Line]) -> None:
    """Print lines as they are, in characters that the console's encoding has."""
    segments = []
    encoding = console.encoding
    for line in lines:
        for text, style in _without_trailing_space(line):
            if not encoding.startswith("utf"):
                text = text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
            segments.append(Segment(text, Style.parse(style) if style else None))
        segments.append(Segment.line())
    end_progress()
    console.print(Segments(segments), crop=False)


def _without_trailing_space(line: Line) -> Line:
    line = list(line)
    while line and not line[-1][0].strip():
        line.pop()
    if line:
        line[-1] = line[-1][0].rstrip(), line[-1][1]
    return line


def fit(line: Line, width: int) -> Line:
    """The line padded or cut to exactly `width` cells."""
    spare = width - sum(cell_len(text) for text, _ in line)
    if spare >= 0:
        return [*line, (" " * spare, "")]
    fitted = []
    for text, style in line:
        if cell_len(text) >= width:
            fitted.append((set_cell_size(text, max(width - 1, 0)) + "…", style))
            break
        fitted.append((text, style))
        width -= cell_len(text)
    return fitted


def wrapped(console: Console, lead: Line, text: str, style: str = "") -> Iterator[Line]:
    """`text` after `lead`, going on under itself for a few lines."""
    indent = sum(cell_len(piece) for piece, _ in lead)
    width = max(console.width - indent, 10)
    for line in wrap(console, wording.shortened(text, max(5 * width, 400)), width):
        yield [*lead, (line, style)]
        lead = [("".join(c if c == "│" else " " for c in piece), look) for piece, look in lead]


def wrap(console: Console, text: str, width: int) -> list[str]:
    return [line.plain.rstrip() for line in Text(text).wrap(console, width)]


def tell(message: str) -> None:
    """Print one line that is not part of the answer."""
    sys.stdout.flush()
    end_progress()
    print(wording.printable(message), file=sys.stderr)


class _Progress:
    """On a terminal, one line that is rewritten. In a log, a line now and then."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._next_at = monotonic() + (0.5 if self._is_terminal else 2)
        self._doing = ""
        self._is_shown = False

    def __call__(self, doing: str, done: int, total: int | None) -> None:
        is_news = self._is_shown and doing != self._doing
        if (monotonic() < self._next_at and not is_news) or not (self._is_terminal or done >= 500):
            return
        text = f"{doing}..."
        if total:
            text = f"{doing}: {done:,} of {total:,} ({done / total:.0%})"
        elif done:
            text = f"{doing}: {done:,}"
        if self._is_terminal:
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
        else:
            print(text, file=sys.stderr, flush=True)
        self._doing, self._is_shown = doing, self._is_terminal
        self._next_at = monotonic() + (0.1 if self._is_terminal else 5)

    def clear(self) -> None:
        if self._is_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._is_shown = False
        self._next_at = monotonic() + (0.5 if self._is_terminal else 2)


@contextmanager
def showing_progress() -> Iterator[None]:
    token = progress.listener.set(_Progress())
    try:
        yield
    finally:
        end_progress()
        progress.listener.reset(token)


def end_progress() -> None:
    """Take the line of progress away, before something else is printed."""
    shown = progress.listener.get()
    if isinstance(shown, _Progress):
        shown.clear()
