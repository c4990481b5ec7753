"""The website, built by Quarto and read in a browser."""

import re
import shutil
import subprocess
from functools import partial
from html import unescape
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

import pytest
from playwright.sync_api import expect

from ad_companion.app.website import write_site_sources
from ad_companion.studies.execution.runner import list_papers

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("quarto"), reason="Quarto is not on the PATH")]


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    root = write_site_sources(tmp_path_factory.mktemp("site"))
    subprocess.run(["quarto", "render", root, "--quiet"], check=True)
    return root / "_site"


def read_pages(site_directory):
    pages = {path: path.read_text(encoding="utf-8") for path in site_directory.rglob("*.html")}
    assert len(pages) > 150
    return pages


def test_every_link_and_image_resolves(site_directory):
    pages = read_pages(site_directory)
    broken_links = set()
    for path, html in pages.items():
        for link, anchor in re.findall(r'<(?:a|img) [^>]*?(?:href|src)="([^":#]+)(?:#([^"]*))?"', html):
            target = (path.parent / unquote(unescape(link))).resolve()
            if not target.exists() or target.suffix in (".ipynb", ".qmd", ".md"):
                broken_links.add((path.name, link))
            elif anchor and f'id="{anchor}"' not in pages[target]:
                broken_links.add((path.name, link, anchor))
    assert not broken_links


def test_every_formula_is_converted_to_mathml(site_directory):
    pages = read_pages(site_directory)
    assert [path.name for path, html in pages.items() if re.search(r'<span class="math \w+">\$', html)] == []
    assert sum(html.count("<math") for html in pages.values()) > 200


def test_diagrams_formulas_and_search_work_in_a_browser(site_directory, browser):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site_directory)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        page = browser.new_page()
        base_url = f"http://127.0.0.1:{server.server_port}"
        errors = []
        page.route(lambda url: not url.startswith(base_url), lambda route: route.abort())
        page.on("pageerror", lambda error: errors.append(error))
        for paper in set(list_papers()) - {"arena"}:
            page.goto(f"{base_url}/docs/papers/{paper}.html")
            expect(page.locator("main svg .node").nth(5)).to_be_visible()
        model_pages = [path for path in site_directory.glob("nbs/**/*.html") if "mermaid-js" in path.read_text("utf-8")]
        assert len(model_pages) >= 4
        for path in model_pages:
            page.goto(f"{base_url}/{path.relative_to(site_directory).as_posix()}")
            expect(page.locator("main svg .node").nth(3)).to_be_visible()
        page.goto(f"{base_url}/nbs/course/evaluation.html")
        expect(page.locator("main")).to_contain_text("Goals.")
        assert page.locator("math mfrac").first.bounding_box()["height"] > 25
        page.locator("#quarto-search button").click()
        page.locator(".aa-Input").press_sequentially("Higher Criticism")
        expect(page.locator(".aa-Item").first).to_contain_text("Criticism", timeout=30_000)
        server.shutdown()
    assert not errors
