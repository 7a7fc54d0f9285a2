"""Time and peak memory of `covnet predict` on a DICOM series of 300 slices at 512².

Run it from the checkout as `python -m benchmarks.prediction RUN`.
"""

import argparse
from collections import Counter
from pathlib import Path

import covnet
from benchmarks.fresh import clock, in_fresh_process, scratch
from benchmarks.measure import hardware, markdown_table
from covnet.data import items
from covnet.inference import inputs
from covnet.workflows import prediction
from tests.runs import phantom_hu
from tests.scans import write_dicom


def run(model: str, series: Path) -> Counter[str]:
    """Predict, and return the seconds spent."""
    spent: Counter[str] = Counter()
    clock(spent, "reading", items, "find_scans")
    clock(spent, "reading", inputs, "read_scan")
    clock(spent, "all", prediction, "for_each_scan")
    found = covnet.predict(model, series)
    assert len(found.slices) == 300, found.failures
    return spent


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    model = parser.parse_args().run
    with scratch() as folder:
        write_dicom(folder / "series", phantom_hu(0, slices=300, size=512), spacing=(1, 0.7, 0.7))
        spent, peak = in_fresh_process(run, model, folder / "series")
    row = (f"{spent['all']:.1f}", f"{spent['reading'] / spent['all']:.1%}", f"{peak / 1e3:.2f}")
    print(f"\n{hardware()}\n")
    print(markdown_table(["seconds", "share spent reading", "peak GB"], [row]))


if __name__ == "__main__":
    main()
