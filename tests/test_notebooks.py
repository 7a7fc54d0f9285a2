"""`make docs` runs the notebooks, and fails on an error or a warning in any of them."""

import nbformat
import pytest

from tests.runs import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def test_the_notebooks_are_in_their_documented_place():
    assert {"1_first_run", "2_descriptors", "3_your_own_scans"} <= {path.stem for path in NOTEBOOKS}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_stores_no_output(path):
    book = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in book.cells)
