import nbformat
import pytest
from nbclient import NotebookClient

from tests.runs import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_without_warnings_and_shows_an_image_or_page(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    book = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in book.cells)
    NotebookClient(book, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    assert [o.text for o in outputs if o.get("name") == "stderr" and o.text.strip()] == []
    assert any("image/png" in o.get("data", {}) or "<iframe" in str(o) for o in outputs)
