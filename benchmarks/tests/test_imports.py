from importlib import import_module

import pytest

from tests.runs import ROOT

PEERS = ("mahotas", "radiomics")


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("benchmarks/*.py")))
def test_a_benchmark_finds_what_it_uses_of_covnet(name):
    try:
        assert import_module(f"benchmarks.{name}").__doc__
    except ModuleNotFoundError as error:
        if error.name not in PEERS:
            raise
        pytest.skip(f"needs {error.name}")
