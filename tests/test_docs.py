"""The Python blocks of each page run in order, as one program."""

import re
import runpy
import sys

import pytest

import bagtag
from tests.support.manual import blocks, skip_without_imports
from tests.support.processes import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


# Each section of recipes.md is a program of its own, in tests/recipes.
WITH_EXAMPLES = [page for page in PAGES if blocks(page.read_text()) and page.name != "recipes.md"]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path):
    program = "\n".join(blocks(page.read_text()))
    skip_without_imports(program)
    (script := tmp_path / "page.py").write_text(program)
    done = run(sys.executable, script, cwd=tmp_path, BAGTAG_DB=tmp_path / "spans.db")
    assert "Traceback" not in done.stderr
    assert "bagtag failed" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_matches_the_docstrings():
    make_reference = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    written = make_reference["PAGE"].read_text("utf-8")
    assert written == make_reference["page"](), "run python docs/make_reference.py"
    assert [name for name in bagtag.__all__ if f"### `{name}`" not in written] == []
