"""The built book, served on loopback and read in headless Chromium. Run by `make site-test`."""

import io
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import yaml
from PIL import Image
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.site
ROOT = Path(__file__).parents[2]
SITE, TOC = ROOT / "_build/html", yaml.safe_load((ROOT / "_toc.yml").read_text())
PAGES = [TOC["root"], *(chapter["file"] for part in TOC["parts"] for chapter in part["chapters"])]
UNTYPESET = """() => {
    const article = document.querySelector("article").cloneNode(true);
    article.querySelectorAll("pre, code, mjx-container, script, style, table.dataframe").forEach(x => x.remove());
    return article.textContent.match(/.{0,30}(\\$|\\\\[a-zA-Z(\\[]).{0,30}/g) ?? [];
}"""

FAINT = """() => {  // text whose contrast with what is behind it is under WCAG's least, 3 to 1
    const parts = colour => colour.match(/[\\d.]+/g).map(Number);
    const linear = x => (x /= 255) <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4;
    const light = ([r, g, b]) => 0.05 + 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
    const behind = x => {
        const colour = parts(getComputedStyle(x).backgroundColor);
        return (colour[3] ?? 1) > 0.5 || !x.parentElement ? colour : behind(x.parentElement);
    };
    const hasText = x => x.matches("mjx-container") || [...x.childNodes].some(y => y.nodeType == 3 && y.data.trim());
    return [...document.querySelectorAll("article :not(mjx-container *, script, style)")].filter(hasText).filter(x => {
        const ratio = light(parts(getComputedStyle(x).color)) / light(behind(x));
        return Math.max(ratio, 1 / ratio) < 3;
    }).map(x => x.outerHTML.slice(0, 80));
}"""


@pytest.fixture(scope="module")
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=SITE)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    assert shutil.which("chromium"), "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])


@pytest.fixture
def visit(browser, address):
    """Open a page at the width of a phone. Any error, failed request or request to another host fails the test."""
    page, problems = browser.new_page(viewport={"width": 390, "height": 844}, color_scheme="dark"), []
    page.route(
        lambda url: not url.startswith(address), lambda route: (problems.append(route.request.url), route.abort())
    )
    page.route("**/favicon.ico", lambda route: route.fulfill(body=""))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))

    def go(name, query=""):
        page.goto(f"{address}/{name}.html{query}")
        page.evaluate("async () => { await window.MathJax?.startup?.promise }")
        return page

    yield go
    page.close()
    assert not problems


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_typeset_fits_a_phone_and_has_working_links(visit, address, name):
    page = visit(name)
    assert page.evaluate(UNTYPESET) == [] and not page.locator("mjx-merror, .stderr, .traceback").count()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    for image in page.locator("article img").evaluate_all("all => all.map(x => [x.alt, x.naturalWidth])"):
        assert len(image[0].split()) > 4 and image[1] > 0
    for link in set(page.locator("a[href]").evaluate_all("all => all.map(x => x.href)")):
        if link.startswith(address):
            target = SITE / unquote(urlsplit(link).path[1:])
            assert target.exists(), link
            assert not (anchor := urlsplit(link).fragment) or f'id="{anchor}"' in target.read_text(), link


@pytest.mark.parametrize("name", [PAGES[0], *(name for name in PAGES if name.startswith("notebooks"))])
def test_a_chapter_is_legible_in_dark_mode_and_its_citations_are_in_the_references(visit, name):
    page = visit(name)
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    assert page.evaluate(FAINT) == []
    for image in page.locator("article img").all():  # dark ink needs its own white paper, undimmed
        pixels = np.array(Image.open(io.BytesIO(image.screenshot())).convert("L"))
        assert (pixels > 250).mean() > 0.2 and (pixels < 128).any()
    references = (ROOT / "book/references.md").read_text(encoding="utf-8")
    for link in page.locator("article a.external").evaluate_all("all => all.map(x => x.href)"):
        assert f"({link})" in references


def test_with_an_address_a_chapter_opens_on_binder_and_colab(tmp_path):
    (tmp_path / "_toc.yml").write_text("format: jb-book\nroot: notebooks/02_improved_bounds\n")
    build = [Path(sys.executable).with_name("jupyter-book"), "build", ROOT, "--toc", tmp_path / "_toc.yml"]
    environment = os.environ | {"SGD_BOUNDS_REPOSITORY": "https://github.com/owner/book"}
    subprocess.run([*build, "--path-output", tmp_path], env=environment, check=True, capture_output=True)
    html = unquote((tmp_path / "_build/html/notebooks/02_improved_bounds.html").read_text(encoding="utf-8"))
    assert "https://mybinder.org/v2/gh/owner/book/main?urlpath=lab/tree/notebooks/02_improved_bounds.ipynb" in html
    assert "https://colab.research.google.com/github/owner/book/blob/main/notebooks/02_improved_bounds.ipynb" in html


def test_the_menu_opens_on_a_phone(visit):
    page = visit(PAGES[0])
    link = page.locator(".bd-sidebar-primary").get_by_role("link", name="Linear")
    expect(link).not_to_be_in_viewport()
    page.locator(".primary-toggle:visible").first.click()
    link.click()
    expect(page.locator("article h1")).to_contain_text("Linear")


def test_search_finds_a_chapter(visit):
    expect(visit("search", "?q=memorisation").locator("#search-results")).to_contain_text("Double descent")


def test_the_slider_changes_the_picture(visit):
    page = visit("notebooks/04_main_theorem")
    slider = page.locator("article input[type=range]").first
    before = page.locator(".slider .frame:visible").inner_text()
    slider.press("End")
    assert page.locator(".slider .frame:visible").inner_text() != before


def test_a_chapter_downloads_as_its_source(visit):
    link = visit("notebooks/05_linear").locator("a.btn-download-source-button").get_attribute("href")
    assert (SITE / "notebooks" / link).read_bytes() == (ROOT / "notebooks/05_linear.ipynb").read_bytes()
