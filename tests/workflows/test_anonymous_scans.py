"""An image of an unknown patient is a scan of its own."""

import pandas as pd

import covnet
from tests.runs import QUICKEST, metrics_of, own_data, write_images


def test_images_without_a_patient_are_scans_in_new_and_stored_runs(tmp_path):
    for number in range(16):
        names = [f"{3 * number + at}.png" for at in range(3)]
        label = ("normal", "covid")[number // 8]
        write_images(tmp_path / "scans" / label, number, names, diseased=number >= 8)
    run = covnet.train(QUICKEST, own_data(tmp_path / "scans"), {"run_dir": str(tmp_path / "run")})
    split, counts = pd.read_csv(run / "split.csv"), metrics_of(run)["counts"]
    assert split["scan"].equals(split["path"])
    assert split["patient"].nunique() < len(split)
    assert counts["scans"] == counts["slices"]

    split.assign(scan=split["patient"]).to_csv(run / "split.csv", index=False)
    assert covnet.evaluate(run)["counts"] == counts
    (run / "metrics.json").unlink()
    assert metrics_of(covnet.resume(run))["counts"] == counts
