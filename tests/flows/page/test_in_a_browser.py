import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.reports import checked, rewrite
from support.steps import run_script

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><script>x</script>$\\frac{$ {{7*7}} 日本'
QUIET = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync",
]  # fmt: skip


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    good = checked(root, "good")
    checked(root, "wrong", wrong=True, case=MARKUP)
    names = [MARKUP, "control \x00 and \ud800", "long" * 60]
    ranking = [{"name": name, "output_snr_db": 3.0} for name in names]
    blame = {"culprits": names, "ranking": ranking}
    rewrite(good, root / "results/locate.json", blame, step="locate_fault", inputs=[])
    row = {
        "rows": [{"id": MARKUP, "worst_token_snr_db": 95.0, "ms_run": 4.0}],
        "snr_db_by_position": [None, 100.0, 95.0],
        "layers": [{"layer": 0, "worst_token_snr_db": 90.0}],
    }
    providers = {"CPUExecutionProvider": {"operators": {MARKUP: 3}}}
    rewrite(
        good,
        root / "results/row.json",
        row,
        subject={"model": MARKUP, "precision": "fp16"},
        placement={"target": "WebGpuExecutionProvider", "providers": providers},
    )
    assert run_script("render_report.py", "--root", root).returncode == 0
    return root / "results"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if not found:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=QUIET)


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_needs_no_script_no_other_file_and_no_side_scrolling(browser, results, width):
    page = browser.new_page(viewport={"width": width, "height": 800}, java_script_enabled=False)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(Path(shutil.copy(results / "report.html", "alone.html")).resolve().as_uri())

    assert [Path(url).name for url in fetched if not url.startswith("data:")] == ["alone.html"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert set(page.locator("figure h3").all_inner_texts()) == {
        "Error by token position", "Error by case", "Error by layer", "Error by node",
        "Placement by operator", "Error against noise",
    }  # fmt: skip
    colour = "cell => getComputedStyle(cell).backgroundColor"
    passed, failed = (page.locator(f"td.cell.{state}").first for state in ("pass", "fail"))
    assert passed.evaluate(colour) != failed.evaluate(colour)
    failed.locator("a").click()
    assert page.locator(".run:target .broken").first.is_visible()


def test_ids_and_node_names_stay_text(browser, results):
    page = browser.new_page()
    page.goto((results / "report.html").as_uri())
    assert page.locator("script, [onerror]").count() == 0
    for place in ("#verdicts", ".run.fail .gates", ".run.located .message"):
        assert MARKUP in page.locator(place).inner_text()
    failures = ElementTree.parse(results / "junit.xml").iter("failure")
    assert [MARKUP in failure.get("message") for failure in failures] == [True, True]
    assert "\\<script\\>" in (results / "report.md").read_text(encoding="utf-8")
