"""All that needs a GPU, in one command: the two tables of speed, and then the GPU tests.

It needs COVNET_DATA with SARS-CoV-2, and the pretrained weights of ResNet50 and VGG16. It is meant
to take under eight minutes, so it stops the tests when that time is over.
"""

import subprocess
import sys
import time

import torch

_SECONDS = 8 * 60 - 10
_TABLES = (
    ["benchmarks.training", "--tables", "speed"],
    ["benchmarks.descriptors", "--tables", "training"],
)


def main() -> None:
    """Store the tables, and exit with the status of the tests."""
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    deadline = time.monotonic() + _SECONDS
    for command in _TABLES:
        subprocess.run([sys.executable, "-m", *command], check=True)
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "--numprocesses", "4", "tests"]
    try:
        sys.exit(subprocess.run(tests, timeout=deadline - time.monotonic(), check=False).returncode)
    except subprocess.TimeoutExpired:
        sys.exit("The tables are stored, but the tests did not finish within eight minutes.")


if __name__ == "__main__":
    main()
