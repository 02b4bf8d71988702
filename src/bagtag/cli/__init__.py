"""The `bagtag` command."""


def main() -> None:
    from bagtag.cli.app import app

    app(prog_name="bagtag")
