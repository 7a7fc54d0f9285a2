import os
from pathlib import Path

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real CT data; tests that ask for it skip without COVNET_DATA."""
    folder = os.environ.get("COVNET_DATA")
    if not folder:
        pytest.skip("needs real data: set COVNET_DATA")
    return Path(folder).resolve()
