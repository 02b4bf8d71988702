"""Langfuse's variables, and the keys of a project."""

import base64
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from bagtag.settings.environment import Environment, SettingError
from bagtag.settings.options import Options

CLOUD = "https://cloud.langfuse.com"
PUBLIC_KEY = "LANGFUSE_PUBLIC_KEY"
SECRET_KEY = "LANGFUSE_SECRET_KEY"
OTLP_PATH = "/api/public/otel"

_MAX_ENVIRONMENT_LENGTH = 40


@dataclass(frozen=True)
class Project:
    """Where one Langfuse project is, and the keys that open it."""

    public_key: str
    secret_key: str = field(repr=False)
    base_url: str = field(repr=False)
    address_setting: str = field(default="base_url", compare=False)
    """The variable or argument that `base_url` came from, for messages."""
    keys_setting: str = field(default=f"{PUBLIC_KEY} and {SECRET_KEY}", compare=False)

    @property
    def authorization(self) -> str:
        return "Basic " + base64.b64encode(f"{self.public_key}:{self.secret_key}".encode()).decode()

    @property
    def advice(self) -> str:
        """What to check when Langfuse refuses the keys."""
        return f"{self.keys_setting}, and that {self.address_setting} is the project's region"


def is_langfuse_url(url: str) -> bool:
    """Whether an OTLP endpoint is Langfuse's."""
    return OTLP_PATH in urlsplit(url).path


def project_of_exporter(url: str, headers: Mapping[str, str]) -> Project | None:
    """The project that an OTLP exporter sends to, if its `Authorization` header holds the keys."""
    authorization = next((value for name, value in headers.items() if name.lower() == "authorization"), "")
    try:
        keys = base64.b64decode(authorization.split()[-1]).decode()
    except (ValueError, IndexError):
        return None
    public_key, _, secret_key = keys.partition(":")
    if not secret_key:
        return None
    base_url = url.partition(OTLP_PATH)[0]
    return Project(public_key, secret_key, base_url, "the OTLP endpoint", "the OTLP Authorization header")


@dataclass(frozen=True)
class LangfuseSettings:
    enabled: bool
    public_key: str | None
    secret_key: str | None = field(repr=False)
    base_url: str = field(repr=False)
    address_setting: str
    environment: str | None
    release: str | None
    sample_rate_text: str
    project_of_tenant: Callable[[str], Mapping[str, str] | None] | None

    @classmethod
    def read(cls, environment: Environment, options: Options) -> Self:
        address_setting = "LANGFUSE_BASE_URL"
        if not environment.text(address_setting) and environment.text("LANGFUSE_HOST"):
            address_setting = "LANGFUSE_HOST"
        return cls(
            enabled=environment.flag("LANGFUSE_TRACING_ENABLED", True),
            public_key=environment.text(PUBLIC_KEY),
            secret_key=environment.text(SECRET_KEY),
            base_url=environment.text(address_setting) or CLOUD,
            address_setting=address_setting,
            environment=environment_name(environment.text("LANGFUSE_TRACING_ENVIRONMENT")),
            release=environment.text("LANGFUSE_RELEASE"),
            sample_rate_text=environment.text("LANGFUSE_SAMPLE_RATE") or "1",
            project_of_tenant=options.langfuse_project,
        )

    @property
    def has_keys(self) -> bool:
        """Whether the variables ask for Langfuse. One key counts, so that the missing one is reported."""
        return self.enabled and bool(self.public_key or self.secret_key)

    @property
    def sample_rate(self) -> float:
        """Raises `SettingError`."""
        try:
            rate = float(self.sample_rate_text)
        except ValueError:
            rate = math.nan
        if not 0 <= rate <= 1:
            raise SettingError(
                f"LANGFUSE_SAMPLE_RATE is {self.sample_rate_text!r}; set it to a number from 0 to 1"
            )
        return rate

    def project(
        self, public_key: str | None = None, secret_key: str | None = None, base_url: str | None = None
    ) -> Project:
        """The project with these keys, taking from the variables what is not given. Raises `SettingError`."""
        public_key = (public_key or "").strip() or self.public_key
        secret_key = (secret_key or "").strip() or self.secret_key
        if not public_key or not secret_key:
            missing = SECRET_KEY if public_key else PUBLIC_KEY
            raise SettingError(
                f"{missing} is not set; set both of Langfuse's keys, from the project's settings, or neither"
            )
        return Project(public_key, secret_key, *self._address(base_url))

    def tenant_project(self, answer: object) -> Project:
        """The project that `langfuse_project` named. Raises `SettingError`.

        A missing key is never taken from the variables: the secret key alone picks the project, so the
        tenant's spans would go to the shared one.
        """
        if not isinstance(answer, Mapping):
            raise SettingError(f"langfuse_project must return a dict or None, not {type(answer).__name__}")
        keys = [answer.get("public_key"), answer.get("secret_key")]
        public_key, secret_key = (key.strip() if isinstance(key, str) else "" for key in keys)
        if not public_key or not secret_key:
            raise SettingError("langfuse_project must return both public_key and secret_key, as text")
        # `host` is the older name in Langfuse's SDK. Ignoring it would send the keys to another server.
        given_url = answer.get("base_url") or answer.get("host")
        base_url, setting = self._address(str(given_url or ""))
        return Project(public_key, secret_key, base_url, setting, "the keys that langfuse_project returns")

    def _address(self, given: str | None) -> tuple[str, str]:
        url, setting = self.base_url, self.address_setting
        if given and given.strip():
            url, setting = given.strip(), "base_url"
        try:
            parts = urlsplit(url)
            is_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_address = False
        if not is_address:
            raise SettingError(f"{setting} is not an http:// or https:// address; write one such as {CLOUD}")
        return url.rstrip("/"), setting


def environment_name(text: str | None) -> str | None:
    """`Prod EU` as `prod-eu`. Langfuse files a name with any other characters under `default`."""
    name = re.sub(r"[^a-z0-9_-]+", "-", (text or "").lower()).strip("-")
    return name[:_MAX_ENVIRONMENT_LENGTH] or None
