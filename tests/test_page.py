"""The report, clicked through in a headless browser."""

import shutil
from dataclasses import asdict, replace

import planted
import pytest
import tiny
from playwright.sync_api import sync_playwright

import tracetune as tt
from tracetune.report.page import write_page
from tracetune.sae.relevance import ActiveFeature

MARKUP = ['<img src=x onerror="document.title=1">', "</script><b>bold</b>"]


@pytest.fixture(scope="module")
def trace():
    model = planted.model({(0, 1): (4, 2), (1, 3): (6, 5)})
    return tt.Tracer(model).text("the red Mary sea says", " Mary so Mary")


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the path")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
        page, faults = browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request", lambda request: request.url.startswith("http") and faults.append(request.url)
        )
        yield page
        assert faults == []


def visit(page, folder, *sections):
    write_page(folder / "report.html", "report", {"": sections})
    page.goto((folder / "report.html").as_uri())


def test_clicking_a_token_shows_its_heads_their_attention_and_its_curves(page, trace, tmp_path):
    visit(page, tmp_path, {"trace": asdict(trace)})
    assert page.locator(".arc").count() == 2
    assert page.locator(".details td").first.inner_text() == "1.3"

    page.click(".token[data-index='5']")
    assert page.locator(".details td").first.inner_text() == "0.1"
    assert page.locator(".decoded code").first.inner_text() == "Mary"
    assert page.locator(".curves svg").count() == 3
    shades = page.eval_on_selector_all(".token", "all => all.map(token => token.style.background)")
    assert [index for index, shade in enumerate(shades) if "0.45" in shade] == [2]

    page.press(".token[data-index='2']", "Enter")
    assert "reached the question" in page.inner_text(".details")


def test_markup_in_a_question_or_a_reply_stays_text(page, tmp_path):
    model = tiny.model()
    marked = tt.Tracer(model).question(
        f"Is {MARKUP[0]} red?", f"{MARKUP[1]} So the answer is no.", []
    )
    marked.hops[0] = replace(marked.hops[0], counterfactual=MARKUP[0], target=MARKUP[1])
    table = {"title": MARKUP[0], "columns": MARKUP, "rows": [MARKUP]}
    visit(page, tmp_path, {"trace": asdict(marked)}, {"text": MARKUP[1]}, table)
    for part in (".passage", ".details", ".table"):
        assert all(markup in page.text_content(part) for markup in MARKUP)
    assert (page.locator("img, b").count(), page.title()) == (0, "report")


def test_a_figure_is_drawn_and_exports_as_svg(page, tmp_path):
    model = tiny.model()
    scores = tt.rank_heads(model, tiny.cases(model))
    (figure,) = scores._repr_mimebundle_().values()
    visit(page, tmp_path, {"figure": figure})
    page.hover(".figure")
    with page.expect_download() as download:
        page.click(".modebar-btn[data-title^='Download']")
    assert "when a head is patched" in download.value.path().read_text()


def test_a_trace_displays_in_a_notebook_whose_output_was_hidden(page, trace):
    page.set_content(f"<div hidden>{trace._repr_html_()}</div>")
    page.eval_on_selector("div", "output => output.hidden = false")
    page.frame_locator("iframe").locator(".arc").first.wait_for(state="attached")
    assert (
        page.frame_locator("iframe").locator(".details h3").inner_text() == "“Mary” in the logits"
    )


def test_a_hops_sae_features_open_with_their_links_and_stay_text(page, trace, tmp_path):
    feature = ActiveFeature(7, 2.5, MARKUP, "https://neuronpedia.org/gpt2-small/0-res-jb/7")
    hops = [replace(hop, features=[feature]) for hop in trace.hops]
    visit(page, tmp_path, {"trace": asdict(replace(trace, hops=hops))})
    page.click(".features summary")
    assert page.get_attribute(".features a", "href") == feature.link
    assert page.locator(".features code").all_inner_texts() == MARKUP
