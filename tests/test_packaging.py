"""bagtag as users get it: built, then installed in an empty environment outside the checkout."""

import os
import sys
import tarfile
import zipfile

import pytest

from tests.support.manual import optional_imports
from tests.support.processes import ROOT, run
from tests.support.programs import require

pytestmark = pytest.mark.timeout(900)


class Installed:
    def __init__(self, folder, *requirements):
        self.folder = folder
        run(require("uv"), "venv", "--python", sys.executable, folder / "env")
        run(require("uv"), "pip", "install", "--python", folder / "env", *requirements)

    def run(self, program, *args):
        programs = self.folder / "env/bin"
        alone = {"PATH": f"{programs}{os.pathsep}{os.defpath}", "PYTHONPATH": ""}
        return run(programs / program, *args, cwd=self.folder, BAGTAG_DB=self.folder / "spans.db", **alone)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(require("uv"), "build", "--python", sys.executable, "--out-dir", folder, ROOT)
    return folder


@pytest.fixture(scope="module")
def wheel(dist):
    return next(dist.glob("*.whl"))


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("bare"), wheel)


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("wheel"), f"bagtag[demo] @ {wheel.as_uri()}", "mypy")


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return Installed(tmp_path_factory.mktemp("git"), f"bagtag[demo] @ git+{ROOT.as_uri()}")


def package_files():
    modules = {path.relative_to(ROOT / "src").as_posix() for path in (ROOT / "src").rglob("*.py")}
    return modules | {"bagtag/py.typed", *(f"bagtag/cli/page/page.{kind}" for kind in ("html", "css", "js"))}


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name for name in names if ".dist-info/" not in name} == package_files()
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def test_the_sdist_holds_what_builds_the_wheel_and_nothing_else(dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    beside = {".gitignore", "CHANGELOG.md", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}
    assert names == beside | {f"src/{name}" for name in package_files()}


@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_the_demo_extra_runs_the_demo(source, request):
    done = request.getfixturevalue(source).run("bagtag", "demo")
    assert "$ bagtag show" in done.stdout
    assert "execute_tool" in done.stdout
    assert not done.stderr


def test_a_users_type_checker_accepts_the_examples(from_wheel):
    examples = [path for path in (ROOT / "examples").glob("*.py") if not optional_imports(path.read_text())]
    done = from_wheel.run("mypy", "--strict", *examples)
    assert done.stdout.startswith("Success")


def test_without_a_framework_a_request_is_recorded_and_shown(bare):
    program = """if True:
        import importlib.util, bagtag
        from opentelemetry import trace

        assert not any(map(importlib.util.find_spec, ["pydantic_ai", "langchain_core", "langgraph"]))
        bagtag.setup()
        with bagtag.request(request_id="req-1", user_id="u-123"):
            trace.get_tracer("app").start_span("checkout").end()
    """
    assert not bare.run("python", "-c", program).stderr
    assert "u-123" in bare.run("bagtag", "show", "req-1").stdout
    bare.run("bagtag", "show", "req-1", "--html", "page.html")
    assert "checkout" in (bare.folder / "page.html").read_text()


def test_without_a_framework_the_other_commands_work(bare):
    assert "doctor" in bare.run("bagtag", "--help").stdout
    assert "spans.db" in "".join(bare.run("bagtag", "doctor").stdout.split())
    program = "import sys; print('bagtag' in sys.modules)"
    assert bare.run("bagtag", "run", "python", "-c", program).stdout == "True\n"


@pytest.mark.parametrize("package", ["export", "query", "cli.page"])
def test_without_extras_what_is_imported_late_has_its_dependencies(bare, package):
    program = f"""if True:
        import importlib, pkgutil, bagtag.{package} as package

        for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
            importlib.import_module(module.name)
    """
    assert not bare.run("python", "-c", program).stderr


def test_make_names_a_python_that_it_cannot_use(tmp_path):
    (python := tmp_path / "python3").write_text('#!/bin/sh\n[ "$1" = -V ] && echo Python 3.9.18\n')
    python.chmod(0o755)
    (tmp_path / "pyproject.toml").touch()
    done = run(
        require("make"), "-f", ROOT / "Makefile", "demo", f"PYTHON={python}", check=False, cwd=tmp_path
    )
    assert done.returncode != 0
    assert f"needs Python 3.11 or later, and {python} is Python 3.9.18" in done.stderr
