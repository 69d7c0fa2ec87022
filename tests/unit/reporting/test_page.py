"""The HTML report, in a real browser."""

import random
import shutil

import pytest
from unit.reporting import made_up
from unit.reporting.browser import Browser

from bpfsee.quoting import safe
from bpfsee.reporters.formats import render
from bpfsee.results.common import Frame

LABELS = "#chart .d3-flame-graph-label"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    def show(result):
        (tmp_path / "report.html").write_bytes(render(result, "html"))
        browser.open(tmp_path / "report.html")
        return browser

    yield show
    assert browser.trouble() == []


@pytest.mark.parametrize("make", made_up.KINDS)
def test_hostile_names_are_shown_as_text(show, make):
    page = show(make(made_up.HOSTILE))
    assert page.texts("img") == []
    assert safe(made_up.HOSTILE) in page.texts("main")[0]
    if page.texts("#chart"):
        page.fire("#search", "input", "<img")
        page.wait_for("found.textContent.startsWith('Matches')")
        assert page.texts("img") == []


def test_tables_sort_by_value_with_empty_figures_last(show):
    page = show(made_up.calls())
    names = "main > .scroll:nth-of-type(1) td:first-child"
    page.fire(".sortable th:nth-child(2)", "click")
    assert page.texts(names) == ["memcpy/memmove", "malloc", "parse", "longjmp", "qsort"]
    for _ in range(2):
        page.fire(".sortable th:nth-child(3)", "click")
    assert page.texts(names)[:3] == ["malloc", "parse", "qsort"]


def test_the_flame_graph_zooms_searches_and_changes_measure(show):
    page = show(made_up.leaks())
    assert page.texts("h1") == ["Leaked 1,256 bytes in 8 blocks"]
    assert len(page.texts(".timeline svg")) == 1
    page.fire("#chart g[name=xmalloc]", "click")
    assert page.texts(LABELS) == ["all", "parse", "main", "parse", "xmalloc"]
    page.fire("#chart g[name=all]", "click")
    assert "add_node" in page.texts(LABELS) and "open_log" not in page.texts(LABELS)
    page.fire("#search", "input", "LOAD")
    assert page.wait_for("found.textContent") == "Matches: 1.04 KiB (84.7%)"
    page.fire("#measure", "change", "2")
    assert "open_log" in page.texts(LABELS)


def test_a_page_of_100000_stacks_stays_small_and_misses_none(show):
    chance = random.Random(1)
    frames = [Frame(f"f{i}") for i in range(40)]
    stacks = [(Frame(f"leaf{i}."), *chance.choices(frames, k=6)) for i in range(100_000)]
    page = show(made_up.leaks_of([made_up.leak("lost", 1, 8, stack) for stack in stacks]))
    assert page.evaluate("document.querySelectorAll('*').length") < 30_000
    page.fire("#search", "input", "leaf77777.")
    assert page.wait_for("found.textContent") == "Matches: 8 B (0.0%)"
    # Following the highlight leads down to the one stack.
    for _ in range(20):
        if "leaf77777." not in page.texts(LABELS):
            page.evaluate(
                "[...document.querySelectorAll('#chart rect[fill=\"#e58cff\"]')]"
                ".at(-1).parentNode.dispatchEvent(new Event('click'))"
            )
    assert "leaf77777." in page.texts(LABELS)
