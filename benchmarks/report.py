"""Tables that read well in a terminal and in Markdown, and their place in the docs."""

import os
import platform
import re
from datetime import date
from importlib.metadata import version
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
PACKAGES = (
    "bagtag",
    "opentelemetry-sdk",
    "langchain",
    "langgraph",
    "pydantic-ai-slim",
    "opentelemetry-instrumentation-genai-langchain",
    "opentelemetry-instrumentation-langchain",
    "langfuse",
    "openinference-instrumentation-langchain",
)


def table(head, rows):
    rows = [head, *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def conditions():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"Measured on {date.today()}: {model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"{platform.system()}, Python {platform.python_version()}.\n"
        f"Versions: {', '.join(f'{name} {version(name)}' for name in PACKAGES)}."
    )


def write(texts, path=PAGE):
    """Put each text between the markers that have its name."""
    page = path.read_text("utf-8")
    for name, text in texts.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        page = f"{page[: page.index(start)]}{start}\n{text}\n{page[page.index(end) :]}"
    path.write_text(page, "utf-8")
