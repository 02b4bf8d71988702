"""Which hosts may be told who is asking, and which callers may say so."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self
from urllib.parse import urlsplit

from bagtag.settings.environment import Environment, SettingError
from bagtag.settings.options import Options

W3C_PROPAGATORS = ("tracecontext", "baggage")

_NAME = re.compile(r"(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")


@dataclass(frozen=True)
class TrustSettings:
    hosts: tuple[str, ...]
    """The trusted hosts: names, `*.suffix` patterns and addresses in lower case, or `*` for all."""
    inbound: bool
    """Whether callers are trusted, for a middleware that was not told."""
    hosted_on_foundry: bool
    foundry_host: str | None
    foundry_session_id: str | None
    frozen_between_requests: bool
    """On AWS Lambda no thread runs once a request has been answered, so its spans cannot wait."""
    propagators: tuple[str, ...]
    """The names in `OTEL_PROPAGATORS`. Empty if it says `none`."""

    @classmethod
    def read(cls, environment: Environment, options: Options) -> Self:
        if options.trusted_hosts is None:
            hosts = _patterns(environment.text("BAGTAG_TRUSTED_HOSTS") or (), "BAGTAG_TRUSTED_HOSTS")
        else:
            hosts = _patterns(options.trusted_hosts, "trusted_hosts")
        propagators = environment.words("OTEL_PROPAGATORS") or W3C_PROPAGATORS
        return cls(
            hosts=hosts,
            inbound=environment.flag("BAGTAG_TRUST_INBOUND"),
            hosted_on_foundry=environment.text("FOUNDRY_HOSTING_ENVIRONMENT") is not None,
            foundry_host=_host_in(environment.text("FOUNDRY_PROJECT_ENDPOINT") or "") or None,
            foundry_session_id=environment.text("FOUNDRY_AGENT_SESSION_ID"),
            frozen_between_requests=environment.text("AWS_LAMBDA_FUNCTION_NAME") is not None,
            propagators=() if "none" in propagators else tuple(propagators),
        )

    def is_trusted(self, host: str | None) -> bool:
        """Whether `host`, which has no port, is trusted. With no host, only `*` matches."""
        return _matches(host or "", self.hosts)

    def is_foundry(self, host: str | None) -> bool:
        return host is not None and _canonical(host) == self.foundry_host


@lru_cache(maxsize=1024)
def _matches(host: str, patterns: tuple[str, ...]) -> bool:
    name = _canonical(host)
    return any(name.endswith(pattern[1:]) if pattern[0] == "*" else name == pattern for pattern in patterns)


def _patterns(given: str | Iterable[str], setting: str) -> tuple[str, ...]:
    patterns = []
    for entry in re.findall(r"[^\s,;]+", given if isinstance(given, str) else ",".join(map(str, given))):
        host = _host_in(entry)
        host = f"*{host}" if host.startswith(".") else host  # As NO_PROXY spells it.
        if not (host == "*" == entry or _NAME.fullmatch(host) or _address(host)):
            raise SettingError(
                f"{setting} has {entry!r}, which is not a host; "
                "list names, addresses or suffixes, such as api.example.com,10.0.0.7,*.internal"
            )
        patterns.append(host)
    return tuple(dict.fromkeys(patterns))


def _host_in(entry: str) -> str:
    """The host in a URL, a `host:port` or a bare host. Empty if there is none."""
    try:
        url = urlsplit(entry if "://" in entry else f"//{entry}")
    except ValueError:
        return ""
    if url.path.strip("/") and not url.scheme:  # A network such as 10.0.0.0/8 is not its first address.
        return ""
    return _address(entry) or _canonical(url.hostname or "")


@lru_cache(maxsize=1024)
def _canonical(host: str) -> str:
    name = host.strip("[]").lower().removesuffix(".")
    try:
        return _address(name) or (name if name.isascii() else name.encode("idna").decode())
    except UnicodeError:
        return name


def _address(text: str) -> str | None:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        return None
