"""`make docs` runs the notebooks, and fails on an error or a warning in any of them."""

import nbformat
import pytest

from tests.runs import ROOT

NAMES = ["1_first_run", "2_descriptors", "3_your_own_scans"]


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_in_its_documented_place_and_stores_no_output(name):
    book = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in book.cells)
