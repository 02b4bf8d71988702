import pytest

import bagtag.cli


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, and gives its exit code, its output and its messages."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def call(*arguments):
        with pytest.raises(SystemExit) as exited:
            bagtag.cli.main([str(argument) for argument in arguments])
        return exited.value.code, *capsys.readouterr()

    return call
