"""`bagtag doctor`: what is instrumented, where spans go, whether that answers, and what to fix."""

import logging
import os
import pkgutil
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from importlib import import_module, metadata
from io import StringIO
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from rich.console import Console
from rich.table import Table
from rich.text import Text

import bagtag
from bagtag import compat, runtime
from bagtag.cli.wording import printable
from bagtag.compat import checks
from bagtag.export import provider
from bagtag.guard import logger
from bagtag.registry import INTEGRATIONS, Integration
from bagtag.settings import SettingError
from bagtag.settings.content import VARIABLE as CONTENT_VARIABLE

# Checking a hook imports its library. With these, none asks for updates or wants its own server.
_FOR_IMPORTS = {
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGGRAPH_RUNTIME_EDITION": "inmem",
    "DATABASE_URI": ":memory:",
    "REDIS_URI": "unused",
    "LANGGRAPH_NO_VERSION_CHECK": "1",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
}
_PROBE_SECONDS = 5
_OK, _NOTE, _PROBLEM = ("ok", "green"), ("--", "dim"), ("FIX", "bold red")
_TRACERS = ("openinference-instrumentation-", "traceloop-sdk", "opentelemetry-instrumentation-")


class Finding(NamedTuple):
    level: tuple[str, str]
    subject: str
    detail: str


def main() -> int:
    """Returns 1 if there is something to fix."""
    for name, value in _FOR_IMPORTS.items():
        os.environ.setdefault(name, value)
    logger.setLevel(logging.ERROR)  # What would be logged is in the report.
    console = Console(highlight=False)
    versions = (f"{name} {_version(name)}" for name in ("bagtag", "opentelemetry-sdk"))
    console.print(", ".join([*versions, f"Python {platform.python_version()}"]))
    try:
        bagtag.setup()
    except SettingError as error:
        sections = {"Settings": [Finding(_PROBLEM, "setting", str(error))]}
    else:
        sections = {
            "Hooks": list(_hooks()),
            "Private names of OpenTelemetry and Python": list(_internals()),
            "Other instrumentors": list(_other_instrumentors()),
            "Where spans go": list(_destinations()),
            "What leaves the process": list(_privacy()),
        }
    for title, findings in sections.items():
        grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        for minimum in (3, 20, None):
            grid.add_column(min_width=minimum, overflow="fold")
        for (word, style), subject, detail in findings:
            grid.add_row(Text(word, style), Text(printable(subject)), Text(printable(detail)))
        console.print(f"\n{title}", style="bold")
        console.print(grid)
    problems = sum(finding.level is _PROBLEM for findings in sections.values() for finding in findings)
    console.print(f"\n{problems} to fix." if problems else "\nNothing to fix.")
    return 1 if problems else 0


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _hooks() -> Iterator[Finding]:
    absent = []
    for row in INTEGRATIONS.values():
        version = row.package and _version(row.package)
        if row.package and not version:
            absent.append(row.package)
        else:
            yield _hooks_of(row, version)
    if absent:
        yield Finding(_NOTE, "not installed", ", ".join(absent))


def _hooks_of(row: Integration, version: str | None) -> Finding:
    subject = f"{row.package} {version}" if row.package else row.name
    if (patches := runtime.current.patches.get(row.name)) is None:
        return Finding(_NOTE, subject, f"off: OTEL_PYTHON_DISABLED_INSTRUMENTATIONS covers bagtag_{row.name}")
    try:
        with redirect_stdout(StringIO()):
            import_module(row.after_import)
            patches.load_awaited(within=row.after_import.partition(".")[0])
    except Exception as error:
        return Finding(_PROBLEM, subject, f"cannot be imported ({type(error).__name__}); install it again")
    if patches.missing:
        return Finding(
            _PROBLEM,
            subject,
            f"missing: {', '.join(patches.missing)}. What these hooks record is lost, and the rest works. "
            f"Upgrade bagtag, or install a release of {row.package or 'it'} that bagtag supports.",
        )
    count = len(patches.active)
    active = f"{count} hook{'s' * (count != 1)} active" if count else "active"
    if version and not SpecifierSet(row.versions).contains(version, prereleases=True):
        return Finding(_NOTE, subject, f"{active}, but only versions {row.versions} are tested")
    return Finding(_OK, subject, active)


def _internals() -> Iterator[Finding]:
    # Each module of `compat` makes its checks as it is imported.
    for module in pkgutil.iter_modules(compat.__path__, f"{compat.__name__}."):
        import_module(module.name)
    passed = [check for check in checks.results if check.passed]
    yield Finding(_OK, f"{len(passed)} as expected", ", ".join(check.subject for check in passed))
    for check in checks.results:
        if not check.passed:
            yield Finding(_NOTE, check.subject, f"has changed, so the fallback is in use. {check.fallback}")


def _other_instrumentors() -> Iterator[Finding]:
    packages = sorted({found.name.lower().replace("_", "-") for found in metadata.distributions()})
    tracers = [name for name in packages if name == "logfire" or name.startswith(_TRACERS)]
    if not tracers:
        yield Finding(_OK, "none installed", "")
        return
    short = (name.removeprefix("opentelemetry-instrumentation-") for name in tracers)
    yield Finding(_OK, f"{len(tracers)} installed", ", ".join(short))
    yield Finding(
        _NOTE, "", "Where one is on, its spans get the request's ids, and no model or tool span is doubled."
    )


def _destinations() -> Iterator[Finding]:
    if runtime.current.settings.export.sdk_disabled:
        yield Finding(
            _NOTE, "nowhere", "OTEL_SDK_DISABLED is true. Tools and services still get the context."
        )
        return
    destinations = provider.destinations()
    with ThreadPoolExecutor() as pool:
        probes = pool.map(lambda destination: destination.probe(_PROBE_SECONDS), destinations)
        for destination, (ok, detail) in zip(destinations, probes, strict=True):
            yield Finding(_OK if ok else _PROBLEM, destination.kind, f"{destination.address}: {detail}")
    if theirs := provider.application_exporters():
        yield Finding(_OK, "the provider's own", ", ".join(theirs))
    elif not destinations:
        yield Finding(_PROBLEM, "nowhere", "Set OTEL_EXPORTER_OTLP_ENDPOINT, Langfuse's keys or BAGTAG_DB.")
    environment = runtime.current.settings.environment
    if metrics := runtime.current.settings.metrics.describe():
        yield Finding(_OK, "metrics", metrics)
    if sampler := environment.text("OTEL_TRACES_SAMPLER"):
        chosen = f"{sampler} {environment.text('OTEL_TRACES_SAMPLER_ARG') or ''}".strip()
        yield Finding(_NOTE, "sampler", f"{chosen}: an unsampled request has no spans")


def _privacy() -> Iterator[Finding]:
    trust = runtime.current.settings.trust
    hosts = trust.hosts
    if "*" in hosts:
        yield Finding(_NOTE, "trusted hosts", "*: every host gets the user and metadata, model vendors too")
    else:
        yield Finding(_OK, "trusted hosts", ", ".join(hosts) or "none; name them in BAGTAG_TRUSTED_HOSTS")
    if trust.inbound:
        yield Finding(_NOTE, "inbound identity", "believed from any caller, by BAGTAG_TRUST_INBOUND")
    else:
        yield Finding(_OK, "inbound identity", "ignored")
    if runtime.current.settings.content.capture:
        yield Finding(_NOTE, "prompts and replies", f"recorded, by {CONTENT_VARIABLE}")
    else:
        yield Finding(
            _NOTE,
            "prompts and replies",
            "unknown: the environment does not ask bagtag for them, but setup(capture_content=...) can, "
            "and another instrumentor records what its own settings say",
        )
    yield Finding(_NOTE, "", "Arguments of setup() in your code outrank all of these.")
