"""`predict` agrees with `evaluate`, keeps what it has done, and knows its limits."""

import os
import random
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import covnet
from covnet import CovnetError
from covnet.cli import main
from tests.imaging.compression import recompress
from tests.runs import TINY, contents, metrics_of, own_data, phantom_hu, write_images
from tests.scans import write_dicom


def test_a_one_image_scan_gets_one_answer_from_both_commands(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    for person, label in enumerate(["covid", "non-covid"] * 2):
        write_images(tmp_path / "in" / label / f"Doe{person}", person, ["0.png"])
    for threshold, answer in ((1e-5, "covid"), (1 - 1e-5, "non-covid")):
        checkpoint = torch.load(run / "best.ckpt", weights_only=True)
        checkpoint["covnet"]["decision"]["threshold"] = threshold
        torch.save(checkpoint, run / "best.ckpt")
        covnet.evaluate(run, own_data(tmp_path / "in"), out=tmp_path / answer)
        assert set(pd.read_csv(tmp_path / answer / "scans.csv")["predicted"]) == {answer}
        assert set(covnet.predict(run, tmp_path / "in").scans["predicted"]) == {answer}


def test_an_overlay_without_data_keeps_the_runs_own(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("COVNET_DATA", str(tmp_path))
    (tmp_path / "sars-cov-2/empty").mkdir(parents=True)
    (tmp_path / "overlay.yaml").write_text("report: {errors: 0}\ndata: {batch_size: 7}")
    metrics = covnet.evaluate(trained, tmp_path / "overlay.yaml")
    assert (metrics["protocol"], metrics["slice"]) == ("patient", metrics_of(trained)["slice"])


def test_the_callers_random_numbers_are_left_alone(trained, tmp_path):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002

    torch.manual_seed(5)
    before = states()
    covnet.evaluate(trained, out=tmp_path / "out")
    covnet.audit(TINY)
    covnet.train(TINY, overrides={"run_dir": tmp_path / "run"})
    assert states() == before
    assert "PL_GLOBAL_SEED" not in os.environ


def test_a_lone_checkpoint_is_evaluated_on_named_data(trained, tmp_path):
    lone = shutil.copy(trained / "best.ckpt", tmp_path / "model.ckpt")
    assert covnet.evaluate(lone, {"data": TINY["data"]})["counts"]["patients"] == 15
    with pytest.raises(CovnetError, match="Name the data"):
        covnet.evaluate(lone)


@pytest.mark.parametrize("typo", ["im", "in/notes.txt"])
def test_a_mistyped_input_keeps_earlier_predictions(typo, trained, tmp_path):
    write_images(tmp_path / "in", 0, ["a.png"])
    (tmp_path / "in/notes.txt").write_text("no scan")
    out = f"--out={tmp_path}/out/p.csv"
    assert main(["predict", str(trained), str(tmp_path / "in"), out]) == 0
    before = contents(tmp_path / "out")
    assert main(["predict", str(trained), str(tmp_path / typo), out]) == 1
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_what_is_done(stop, trained, tmp_path, monkeypatch):
    write_images(tmp_path / "in", 0, [f"{number}.png" for number in range(6)])

    def opening(file, *args, original=Image.open, **options):
        if str(getattr(file, "name", "")).endswith("4.png"):
            signal.raise_signal(stop)
        return original(file, *args, **options)

    monkeypatch.setattr(Image, "open", opening)
    before = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("SIGTERM would end the process"))
    ctrl_c = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        status = main(["predict", str(trained), str(tmp_path / "in"), f"--out={tmp_path}/p.csv"])
    finally:
        signal.signal(signal.SIGTERM, before)
        signal.signal(signal.SIGINT, ctrl_c)
    assert (status, len(pd.read_csv(tmp_path / "p_scans.csv"))) == (130, 4)


def test_a_damaged_jpeg_ls_header_costs_one_input(trained, tmp_path):
    write_images(tmp_path / "in", 0, ["z.png"])
    (file,) = write_dicom(tmp_path / "in/series", phantom_hu(0, slices=1))
    recompress(file, "JPEGLSLossless")
    content = bytearray(file.read_bytes())
    content[content.index(b"\xff\xd8\xff\xf7") + 6] ^= 0x20  # the bits per sample
    file.write_bytes(content)
    found = covnet.predict(trained, tmp_path / "in")
    assert (len(found.scans), len(found.failures)) == (1, 1)
    assert str(file) in found.failures[0]


def test_the_report_is_safe_to_send(tmp_path):
    for person in range(12):
        folder = tmp_path / "in" / ("covid" if person % 2 else "normal") / f"Winterbottom{person}"
        write_images(folder, person, ["secret.png", "b.png"])
    shutil.copy(folder / "b.png", folder / "copy.png")
    data = own_data(tmp_path / "in", protocol="published")
    full = {"report": {"audit": True, "errors": 3}, "run_dir": str(tmp_path / "run")}
    covnet.train(TINY, data, full)
    covnet.audit(data, out=tmp_path / "audit")
    for folder in (tmp_path / "run", tmp_path / "audit"):
        report, cases = (folder / "report.html").read_text(), folder / "cases.html"
        assert not any(text in report for text in ("Winterbottom", ".png", "base64", str(tmp_path)))
        assert all(text in cases.read_text() for text in ("Winterbottom", "base64", "patient data"))


def test_the_printed_answer_names_the_threshold_and_how_to_join_images(trained, tmp_path, capsys):
    write_images(tmp_path / "scan", 3, ["0.png", "1.png"])
    command = ["predict", str(trained), str(tmp_path / "scan"), f"--out={tmp_path / 'p.csv'}"]
    for options, is_hinted in (([], True), (["--folder_scans"], False)):
        assert main([*command, *options]) == 0
        printed = capsys.readouterr().out
        assert f"above p = {covnet.load(trained).decision.threshold:.3f}" in printed
        assert ("--folder_scans joins" in printed) == is_hinted


def test_the_methods_say_how_slices_became_a_scans_answer(trained):
    words = {
        "mean": "mean of its slices",
        "top_quarter": "highest quarter",
        "max": "highest of its",
    }
    text = (trained / "paper/methods.txt").read_text()
    (sentence,) = (own for own in text.split(". ") if own.startswith("A scan's answer"))
    assert words[covnet.load(trained).decision.aggregation] in sentence
