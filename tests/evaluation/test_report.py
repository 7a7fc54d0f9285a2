import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

import covnet
from covnet.evaluation.results import Results
from tests.runs import FULL_REPORT, TINY, own_data, write_class_folders

NAME = "=1+<img src=x onerror=alert(1)> $x_$"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A cross-validation in which a class, a patient and a copied file have a hostile name."""
    folder = tmp_path_factory.mktemp("report")
    root = write_class_folders(folder / "scans", ("normal", NAME), patients=9)
    shutil.copy(root / "normal/person1/0.png", root / f"normal/person1/{NAME * 3}.png")
    (root / "normal/person1").rename(root / "normal" / NAME)
    data = own_data(root, folds=3)
    return covnet.crossval(TINY, FULL_REPORT, data, overrides={"run_dir": folder / "run"})


def test_names_stay_text(run):
    for name in ("report.html", "cases.html"):
        page = (run / name).read_text(encoding="utf-8")
        assert "<img src=x" not in page
        assert "&lt;img src=x" in page
    for table in ("predictions.csv", "scans.csv", "fold-0/split.csv"):
        assert ",=1" not in (run / table).read_text(encoding="utf-8").replace("\n", ",")


def test_the_errors_are_the_most_confident_of_all_folds(run):
    results = Results.read(run)
    table = results.slices.assign(sure=results.slices.filter(like="p_").max(axis=1))
    worst = table[table["label"] != table["predicted"]].groupby("patient")["sure"].max()
    assert [m["probability"] for m in results.appendix.mistakes] == worst.nlargest(3).tolist()
    assert len(results.appendix.histories) == 3


def test_a_report_can_be_made_without_images(run, tmp_path):
    covnet.evaluate(run, overrides={"report.errors": 0}, out=tmp_path)
    assert "base64" not in (tmp_path / "cases.html").read_text(encoding="utf-8")
    assert "Audit of the data" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "report.json").read_text())["mistakes"] == []


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_opens_cleanly_and_offline(run, width, tmp_path):
    address, requests, complaints = (run / "report.html").as_uri(), [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, complaints.append)
        page.goto(address)
        page.screenshot(path=tmp_path / "report.png", full_page=True)
        assert page.locator("h2, h3").all_inner_texts()[:3] == ["Results", "ROC", "Decision curve"]
        assert page.locator("h1 + p").inner_text().count("On 18 test patients") == 1
        assert not page.locator("blockquote").is_visible()
        for summary in page.locator("summary").all():
            summary.click()
        assert NAME in page.locator("blockquote").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.goto(cases := (run / "cases.html").as_uri())
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert widths == [672] * 3 + [96]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [address, cases]
