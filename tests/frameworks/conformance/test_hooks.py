"""The newer frameworks: every hook fits, one that has moved costs only itself, and all are undone."""

import inspect

import bagtag
from bagtag import runtime
from bagtag.compat import patching
from bagtag.integrations import activation
from bagtag.registry import INTEGRATIONS
from tests.support.frameworks import Carrier, call
from tests.support.processes import run_python
from tests.support.spans import values


def test_every_hook_is_found(newer):
    patches = runtime.current.patches[newer.framework]
    assert (bool(patches.active), patches.missing) == (True, [])


def test_without_any_one_private_hook_the_run_still_has_its_span_and_its_user(
    newer, bagtag_spans, monkeypatch, caplog
):
    row, agent = INTEGRATIONS[newer.framework], newer(lambda carrier: carrier.request_context.user_id)
    private = [hook for hook in runtime.current.patches[row.name].active if "._" in hook or ":_" in hook]
    assert private
    for hook in private:
        moved = hook.replace(":", ".").rpartition(".")[2]

        def find(owner, name, moved=moved):
            """The framework still needs the function, so it is hidden from bagtag alone."""
            return inspect.getattr_static(owner, "gone" if name == moved else name)

        monkeypatch.setattr(patching, "inspect", type("Hiding", (), {"getattr_static": find}))
        activation.disable(row)
        activation.enable(row)
        assert hook in runtime.current.patches[row.name].missing

        bagtag_spans.clear()
        with bagtag.request(user_id="u"):
            assert call(agent, "arun", Carrier()) == "the answer is u"
            call(agent, "astream", Carrier())
        assert [run.name for run in bagtag_spans.runs] == [newer.root] * 2
        assert values(bagtag_spans, "user.id") == {"u"}
    assert "bagtag cannot hook" in caplog.text


def test_once_it_is_switched_off_a_run_is_not_traced(newer, bagtag_spans):
    activation.disable(INTEGRATIONS[newer.framework])
    assert newer().run() == "the answer is done"
    assert bagtag_spans.runs == []


def test_an_applications_own_package_named_agents_is_left_alone(tmp_path):
    (tmp_path / "agents").mkdir()
    for module in ("__init__", "run"):
        (tmp_path / "agents" / f"{module}.py").touch()
    program = """
        import sys, bagtag
        bagtag.setup()
        import agents.run
        print([name for name in sys.modules if name.startswith("bagtag.integrations.frameworks.")])
    """
    done = run_python(program, cwd=tmp_path, BAGTAG_DB=tmp_path / "spans.db")
    assert done.stdout == "[]\n"
    assert "bagtag failed" not in done.stderr
