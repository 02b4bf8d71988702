"""Which hosts may be told who is asking, and which callers may say so."""

import ipaddress
import re
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import urlsplit

from bagtag import env
from bagtag.context import scope

_NAME = re.compile(r"(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")

_given: tuple[str, ...] | None = None
_hosts: tuple[str, ...] | None = None


def configure(trusted_hosts: str | Iterable[str] | None = None) -> None:
    """Read the settings. Without `trusted_hosts`, an earlier call's hold, or else `BAGTAG_TRUSTED_HOSTS`."""
    global _given, _hosts
    inbound()
    if trusted_hosts is not None:
        _given = _patterns(trusted_hosts, "trusted_hosts")
    name = "BAGTAG_TRUSTED_HOSTS"
    _hosts = _patterns(env.text(name) or (), name) if _given is None else _given
    _forget()
    if "*" in _hosts:
        from bagtag.propagation.encoding import members_of

        scope.shared_baggage = members_of


def reset() -> None:
    global _given, _hosts
    _given = _hosts = None
    _forget()


def _forget() -> None:
    scope.shared_baggage = None
    is_trusted.cache_clear()
    is_foundry.cache_clear()


def hosts() -> tuple[str, ...]:
    """The trusted hosts: names, `*.suffix` patterns and addresses in lower case, or `*` for all."""
    if _hosts is None:
        configure()
    return _hosts or ()


def inbound() -> bool:
    """Whether callers are believed, for a middleware that was not told."""
    return env.flag("BAGTAG_TRUST_INBOUND")


def hosted_on_foundry() -> bool:
    return env.text("FOUNDRY_HOSTING_ENVIRONMENT") is not None


@lru_cache(maxsize=1024)
def is_trusted(host: str | None) -> bool:
    """Whether `host`, which has no port, is trusted. With no host, only `*` matches."""
    name = _canonical(host or "")
    return any(name.endswith(pattern[1:]) if pattern[0] == "*" else name == pattern for pattern in hosts())


@lru_cache(maxsize=1024)
def is_foundry(host: str | None) -> bool:
    endpoint = env.text("FOUNDRY_PROJECT_ENDPOINT")
    return bool(host and endpoint and _canonical(host) == _host_in(endpoint))


def _patterns(given: str | Iterable[str], setting: str) -> tuple[str, ...]:
    patterns = []
    for entry in re.findall(r"[^\s,;]+", given if isinstance(given, str) else ",".join(map(str, given))):
        host = _host_in(entry)
        host = f"*{host}" if host.startswith(".") else host  # As NO_PROXY spells it.
        if not (host == "*" == entry or _NAME.fullmatch(host) or _address(host)):
            raise env.SettingError(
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
