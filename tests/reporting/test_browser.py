"""The page as a browser shows it. Every test also fails on a request or a logged error."""

import csv
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import selfrec
from selfrec.core.text import visible

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="There is no chromium on PATH.")
expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    page, faults, path = browser.new_page(), [], tmp_path / "report.html"
    page.on("console", lambda log: log.type in ("error", "warning") and faults.append(log.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url != path.as_uri() and faults.append(request))

    def open_report(runs):
        selfrec.report(runs, out=path)
        page.goto(path.as_uri())
        choose(page)
        return page

    yield open_report
    page.close()
    assert faults == []


def choose(page, **choices):
    for name, value in choices.items():
        page.select_option(f"select[name={name}]", str(value))
    expect(page.locator("#explorer")).to_have_attribute("aria-busy", "false")


def tokens(page):
    """Each token's text, and its colour's red, blue and opacity."""
    return page.eval_on_selector_all(
        ".tokens span",
        """spans => spans.map(span => {
            const [red, , blue, opacity] = getComputedStyle(span).backgroundColor.match(/[\\d.]+/g);
            const text = span.textContent.replaceAll("↵", "");
            return {text, warm: +red > +blue, depth: +opacity};
        })""",
    )


def draw(plot):
    plot.scroll_into_view_if_needed()
    expect(plot).to_contain_class("drawn")


def test_figures_are_drawn_only_when_reached_and_fit_a_phone(visit, probed, scripted):
    page = visit([probed, scripted])
    page.set_viewport_size({"width": 375, "height": 700})
    plots = page.locator(".plot:visible").all()
    expect(plots[-1]).not_to_contain_class("drawn")
    for plot in (plots[0], *page.locator("#analysis-probe .plot").all(), plots[-1]):
        draw(plot)
    with page.expect_download() as download:
        page.locator("#analysis-probe [aria-label='Download as SVG']").first.dispatch_event("click")
    assert "null, 95% limit" in download.value.path().read_text()
    page.wait_for_function("() => document.documentElement.scrollWidth <= 375")


def test_the_explorer_colours_the_chosen_game_by_the_chosen_measure(visit, probed, scripted):
    page = visit([probed, scripted])
    choose(page, game=3, colour="probe")
    shown, scores = tokens(page), probed.analyses()["probe"].tables["tokens"]
    scores = scores[scores["transcript_id"] == "3/main"].set_index("position")["score"]
    assert [token["text"] for token in shown] == probed.token_texts("3/main")
    strongest = scores.abs().idxmax()
    assert max(range(len(shown)), key=lambda at: shown[at]["depth"]) == strongest
    assert shown[strongest]["warm"] == (scores[strongest] > 0)
    assert {at for at, token in enumerate(shown) if token["depth"]} <= set(scores.index)

    choose(page, transcript="move-2")
    assert [token["text"] for token in tokens(page)] == probed.token_texts("3/move-2")

    choose(page, game=5, transcript="main", colour="attention")
    for layer, head in ((0, 1), (2, 1), (2, 3)):
        choose(page, layer=layer, head=head)
        coloured = [at for at, token in enumerate(tokens(page)) if token["depth"]]
        assert coloured == [0, 10 * layer + head + 1]

    choose(page, run=1)
    expect(page.locator(".game-tables")).to_contain_text("zxqv9")
    expect(page.locator(".reading")).to_be_hidden()
    expect(page.locator("select[name=layer]")).to_be_hidden()


def test_hostile_text_stays_text_in_the_page_the_figures_and_csv(visit, hostile_run, hostile):
    page = visit(hostile_run)
    section = page.locator("#analysis-odd")
    draw(section.locator(".plot"))
    page.locator("#runs summary").click()
    for place in (
        "#analysis-odd .note",
        "#analysis-odd .series",
        "#analysis-odd .yaxislayer-above",
        ".tokens",
        "#runs",
    ):
        shown = page.locator(place).text_content()
        assert [text for text in hostile if visible(text) not in shown] == [], place
    assert page.locator(".game-tables td").all_text_contents().count(hostile[1]) == 2
    assert page.locator("img, svg a").count() == 0
    assert page.evaluate("window.ran") is None

    section.locator("summary").click()
    with page.expect_download() as download:
        section.get_by_text("Download CSV").click()
    moves = [row["move"] for row in csv.DictReader(download.value.path().read_text().splitlines())]
    assert moves[:5] == [*hostile[:3], "\\x1b[31mred", "'=1+1"]
