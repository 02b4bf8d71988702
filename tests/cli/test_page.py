import pytest

from bagtag import query
from bagtag.cli.page import render_page
from tests.cli.browser import chromium
from tests.cli.test_questions import desk, talk
from tests.query.stories import Recording, ids, refund

SHOWN = "[...document.querySelectorAll('.row')].filter(row => row.offsetHeight).length"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a story's page, and afterwards checks that it fetched nothing and raised nothing."""
    page = tmp_path / "page.html"

    def visit(recording, request_id="req-1", **options):
        page.write_text(
            render_page(query.lookup(request_id, url=recording.save(tmp_path / "spans.db"))), "utf-8"
        )
        browser.open(page, **options)

    yield visit
    seen = [(event.get("method"), event.get("params")) for event in browser.events]
    assert [what["request"]["url"] for kind, what in seen if kind == "Network.requestWillBeSent"] == [
        page.as_uri()
    ]
    assert [what for kind, what in seen if kind in ("Runtime.exceptionThrown", "Log.entryAdded")] == []


def test_the_heading_and_the_waterfall_tell_the_story(browser, visit):
    visit(refund(Recording()))
    for fact in ("req-1", "completed", "u-123", "s-456", "3.00 s of work over 2d 3h", "4,095"):
        assert fact in browser.text("header")
    assert browser.js(SHOWN) == 11
    assert "waited for u-900" in browser.text("[data-kind=wait]")
    paused, resume = (browser.box("[data-kind=run] .track i", index) for index in (0, 1))
    wait = browser.box("[data-kind=wait] .track i")
    assert (wait["left"], wait["right"]) == pytest.approx((paused["right"], resume["left"]), abs=1)
    assert paused["width"] == pytest.approx(2 * resume["width"], abs=1)
    assert resume["width"] > wait["width"] > 20


def test_a_click_or_a_key_shows_a_spans_details(browser, visit):
    visit(refund(Recording()))
    assert browser.box("aside")["height"] == 0
    browser.click(".row[data-state=failed]")
    for detail in (
        "execute_tool find_order",
        "orders took too long",
        "bagtag.metadata.tenant",
        "exception.type",
    ):
        assert detail in browser.text("aside")
    browser.press("ArrowUp")
    assert "1,200 in, 40 out" in browser.text("aside")
    browser.press("Escape")
    assert browser.box("aside")["height"] == 0


def test_a_branch_folds_and_unfolds(browser, visit):
    visit(refund(Recording()))
    browser.click("[data-kind=run] .twist")
    assert browser.js(SHOWN) == 6
    browser.click("[data-kind=run] .twist")
    assert browser.js(SHOWN) == 11


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_theme_follows_the_system_until_it_is_switched(browser, visit, scheme):
    def is_dark():
        return int(browser.js("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")) < 128

    visit(refund(Recording()), scheme=scheme)
    assert is_dark() == (scheme == "dark")
    browser.click("#theme")
    assert is_dark() == (scheme == "light")


def test_a_phone_needs_no_sideways_scrolling(browser, visit):
    visit(refund(Recording()), width=380)
    assert browser.js("document.documentElement.scrollWidth") <= 380


def test_recorded_markup_stays_text(browser, visit):
    odd = "\"'></title></script><!--<img src=x onerror='window.ran=1'>{{ 7*7 }}"
    r = Recording()
    request = ids(odd, odd, odd, tags=[odd], **{odd: odd})
    said = talk([("user", odd), (odd, odd)], [("assistant", odd)])
    options = {"service": odd, "error": ValueError(odd), "outcome": odd, "attributes": said}
    r.feedback(2, r.span(f"invoke_agent {odd}", 0, 1, request=request, **options), odd, odd, odd)
    visit(r, odd)
    browser.click(".row")
    assert browser.text("h1") == browser.text(".message p") == browser.text("aside .message p") == odd
    assert browser.text("aside h2") == f"invoke_agent {odd}"
    assert browser.js("[document.images.length, document.scripts.length, 'ran' in window]") == [0, 2, False]


def test_a_session_is_drawn_as_a_conversation_with_each_steps_messages(browser, tmp_path):
    page = tmp_path / "session.html"
    page.write_text(render_page(query.session("s-1", url=desk().save(tmp_path / "spans.db"))), "utf-8")
    browser.open(page, height=1400)
    said = browser.js(
        "[...document.querySelectorAll('.message')].map(each => each.innerText.split(/\\s+/, 3))"
    )
    assert said == [["ann", "Where", "is"], ["agent", "It", "is"], ["ann", "Is", "this"]]
    assert "I am in Bergen" in browser.text(".feedback")
    assert "$0.0067" in browser.text("header")
    browser.click("summary")
    browser.click(".row[data-kind=model]")
    assert "find(order=7)" in browser.text("aside [data-role=call]")
    assert '"parts"' not in browser.text("aside")
