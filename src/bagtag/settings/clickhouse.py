"""Where ClickHouse is. `collector-config/clickhouse.yaml` reads the same variables."""

from dataclasses import dataclass, field
from typing import Self

from bagtag.settings.environment import Environment


@dataclass(frozen=True)
class ClickHouseSettings:
    url: str | None = field(repr=False)
    database: str | None
    user: str | None
    password: str | None = field(repr=False)

    @classmethod
    def read(cls, environment: Environment) -> Self:
        return cls(
            url=environment.text("CLICKHOUSE_URL"),
            database=environment.text("CLICKHOUSE_DATABASE"),
            user=environment.text("CLICKHOUSE_USER"),
            password=environment.text("CLICKHOUSE_PASSWORD"),
        )
