"""The chart of the peers table, as an SVG with no background, in colours that suit light and dark pages."""

from html import escape

from benchmarks.peers import FLOOR, OURS
from benchmarks.workloads import WORKLOADS

_TEXT, _OURS, _PEER = "#768390", "#2f81f7", "#8b949e"
_LABELS, _PANEL, _FULL, _ROW, _BAR, _TOP = 215, 335, 170, 46, 15, 58


def _text(x, y, words, more=""):
    return f'<text x="{x:.0f}" y="{y}" {more}>{escape(words)}</text>'


def _bar(x, y, share, colour, more=""):
    width = min(max(share, 0), 1.3) * _FULL
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR}" fill="{colour}" {more}/>', x + width


def _pair(x, y, result):
    """Each pair has its own scale: the peer's bar is always as long."""
    ratio, peer = result.ratios[OURS].value, result.cheapest
    ours, end = _bar(x, y, ratio, _OURS)
    floor, _ = _bar(x, y, min(ratio, result.ratios[FLOOR].value), "#000", 'opacity=".3"')
    theirs, _ = _bar(x, y + _BAR + 2, 1, _PEER, 'opacity=".55"')
    label = f"{ratio:.2f} ({result.added[OURS].value:.2f} ms)"
    return [
        ours,
        floor,
        theirs,
        _text(end + 6, y + 12, label, f'fill="{_OURS}" font-weight="600"'),
        _text(x + _FULL + 6, y + _BAR + 14, f"{peer}, {result.added[peer].value:.1f} ms", 'font-size="11"'),
    ]


def draw(results):
    names = list(dict.fromkeys(result.workload for result in results))
    width, height = _LABELS + 2 * _PANEL, _TOP + _ROW * len(names) + 20
    title = "CPU time that bagtag adds to a run, as a share of what the cheapest peer adds"
    key = "Blue is bagtag, and its darker part what the OpenTelemetry SDK spends on making the same spans."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img"'
        f' font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12" fill="{_TEXT}">',
        f"<title>{title}</title>",
        _text(0, 16, title, 'font-size="15" font-weight="600"'),
        _text(_LABELS, _TOP - 12, "Content off", 'font-weight="600"'),
        _text(_LABELS + _PANEL, _TOP - 12, "Content on", 'font-weight="600"'),
        _text(0, height - 6, key),
    ]
    for row, name in enumerate(names):
        parts.append(_text(0, _TOP + row * _ROW + 20, WORKLOADS[name].title.replace("`", "")))
    for result in results:
        parts += _pair(_LABELS + result.content * _PANEL, _TOP + names.index(result.workload) * _ROW, result)
    return "\n".join([*parts, "</svg>\n"])
