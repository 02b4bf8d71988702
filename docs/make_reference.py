"""Writes reference.md from the docstrings of the public names: `python docs/make_reference.py`"""

import ast
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).with_name("reference.md")

SECTIONS = {
    "Switching on": "setup flush shutdown",
    "The request": "request current identify bind detached trace_id RequestContext RequestContextBuilder",
    "Other processes": "inject extract asgi.RequestContextMiddleware wsgi.RequestContextMiddleware",
    "Agents and pauses": "Agent AgentResult ResumeError paused_context apaused_context",
    "Answers": "feedback query.lookup query.session query.search query.usage query.forget",
    "Other libraries": "langfuse.LangfuseSpanProcessor structlog.add_request_context",
}

INTRODUCTION = """# Reference

The public names of `bagtag`. Any other module is internal, and may change in any release.
This page is written from the docstrings by `python docs/make_reference.py`.
"""


def signature(name, target):
    """The call as a user writes it, with defaults and without types."""
    if inspect.isclass(target):
        target = vars(target).get("__init__")
        if not inspect.isfunction(target) or target.__code__.co_filename.startswith("<"):
            return name
    definition = ast.parse(textwrap.dedent(inspect.getsource(target))).body[0]
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments = re.sub(r"^self(, /)?(, )?", "", ast.unparse(definition.args))
    return f"{'await ' if inspect.iscoroutinefunction(target) else ''}{name}({arguments})"


def markdown(docstring):
    """A docstring whose sections are `Args:`, `Returns:`, `Raises:` and `Example:`."""
    summary, *rest = re.split(r"^(\w+):\n", docstring, flags=re.M)
    parts = [summary.strip()]
    for title, body in zip(rest[::2], map(textwrap.dedent, rest[1::2]), strict=True):
        if title.startswith("Example"):
            parts.append(f"```pycon\n{body.strip()}\n```")
        elif title in ("Args", "Attributes", "Raises"):
            items = re.findall(r"^(\S[^:\n]*): (.*(?:\n +.*)*)", body, flags=re.M)
            verb = "Raises " if title == "Raises" else ""
            parts.append("\n".join(f"- {verb}`{name}`: {' '.join(text.split())}" for name, text in items))
        else:
            parts.append(f"**{title}:** {' '.join(body.split())}")
    return "\n\n".join(parts)


def members(cls):
    for name, member in vars(cls).items():
        function = member.fget if isinstance(member, property) else member
        is_ours = inspect.isfunction(function) and function.__module__ == cls.__module__
        if is_ours and function.__doc__ and not name.startswith("_"):
            called = name if isinstance(member, property) else signature(name, function)
            first_paragraph = inspect.getdoc(function).partition("\n\n")[0]
            yield f"- `{called}`: {' '.join(first_paragraph.split())}"


def entry(name):
    target = pkgutil.resolve_name(f"bagtag.{name}")
    parts = [f"### `{name}`", f"`{signature(f'bagtag.{name}', target)}`", markdown(inspect.getdoc(target))]
    if inspect.isclass(target):
        parts.append("\n".join(members(target)))
    return "\n\n".join(filter(None, parts))


def page():
    parts = [INTRODUCTION.strip()]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *map(entry, names.split())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
