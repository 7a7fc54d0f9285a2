import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import ndimage

import covnet
from covnet import CovnetError
from covnet.cli import main
from covnet.data.phantom import draw_patient
from tests.runs import TINY, as_file, contents, metrics_of, own_data, phantom_hu, write_images
from tests.scans import write_dicom, write_nifti

IDENTITY = {
    "PatientName": "Winterbottom^Ann",
    "PatientBirthDate": "19570311",
    "StudyDate": "20200417",
}
PRIVATE = ("Winterbottom", "19570311", "20200417", "MRN77")


@pytest.fixture
def inputs(tmp_path):
    """Three good inputs, then five bad ones named after what their message must say."""
    folder, hu = tmp_path / "in", phantom_hu(0, diseased=True, slices=8)
    tags = IDENTITY | {"PatientID": "MRN77"}
    write_images(folder, 0, ["image.png"])
    write_nifti(folder / "volume.nii.gz", hu, axes="SPR")
    write_dicom(folder / "series", hu, **tags)
    for file in write_dicom(folder / "missing", hu, spacing=(20, 1, 1), **tags)[2:6]:
        file.unlink()
    write_dicom(folder / "modality", hu, Modality="MR", **tags)
    write_dicom(
        folder / "localiser", hu[:1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **tags
    )
    belly = np.where(ndimage.binary_fill_holes(hu[0] > -500), 40, -1000).astype("int16")
    belly[40:][belly[40:] > 0] = -150  # fat
    noise = np.random.default_rng(0).integers(-30, 30, hu.shape, "int16")
    write_nifti(folder / "chest.nii.gz", belly + noise)
    (folder / "truncated.nii.gz").write_bytes((folder / "volume.nii.gz").read_bytes()[:9000])
    return folder


def assert_reports_the_bad_inputs(printed, folder):
    lines = printed.err.replace(f"{folder}/", "").splitlines()
    for name in ("missing", "modality", "localiser", "chest", "truncated"):
        (line,) = [line for line in lines if line.strip().startswith(name)]
        assert name in line.partition(":")[2].lower() or " MR" in line
    assert not any(text in printed.out + printed.err for text in PRIVATE)


def test_predict_goes_on_past_bad_inputs(trained, inputs, tmp_path, capsys):
    assert main(["predict", str(trained), str(inputs), "--out", str(tmp_path / "p.csv")]) == 1
    assert_reports_the_bad_inputs(capsys.readouterr(), inputs)
    slices, scans = (pd.read_csv(tmp_path / name) for name in ("p.csv", "p_scans.csv"))
    assert scans["scan"].tolist() == [
        str(inputs / n) for n in ("image.png", "series", "volume.nii.gz")
    ]
    assert scans["p_covid"][1] == scans["p_covid"][2]
    live = (
        covnet.load(trained)(covnet.read_scan(inputs / "series").slices).softmax(1)[:, 1].detach()
    )
    np.testing.assert_allclose(slices["p_covid"][1:9], live, atol=0.02)  # the CPU may choose bf16


def test_predict_uses_the_rule_in_the_checkpoint(trained, inputs, tmp_path):
    checkpoint = torch.load(trained / "best.ckpt", weights_only=True)
    checkpoint["covnet"]["decision"] = {"pooling": "max", "threshold": 1e-5}
    torch.save(checkpoint, tmp_path / "max.ckpt")
    found = covnet.predict(tmp_path / "max.ckpt", *(inputs / "series").iterdir())
    (scan,) = found.scans.to_dict("records")
    assert scan["p_covid"] == found.slices["p_covid"][found.slices["pooled"]].max()
    assert (scan["predicted"], found.failures) == ("covid", [])


def test_predict_replaces_only_its_own_files(trained, inputs, tmp_path):
    write_images(tmp_path / "one", 5, ["a.png", "b.png"])
    for folder_scans, scans in ((False, 2), (True, 1)):
        covnet.predict(trained, tmp_path / "one", out=tmp_path / "p.csv", folder_scans=folder_scans)
        assert len(pd.read_csv(tmp_path / "p_scans.csv")) == scans
    with pytest.raises(CovnetError, match="not made by predict"):
        covnet.predict(trained, inputs, out=trained / "predictions.csv")


def test_segment_writes_masks_on_each_inputs_grid(trained_unet, inputs, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["segment", str(trained_unet), str(inputs), "--out", str(out)]) == 1
    assert_reports_the_bad_inputs(capsys.readouterr(), inputs)
    scans = pd.read_csv(out / "scans.csv")
    assert scans["name"].tolist() == ["image", "series", "volume"]
    assert Image.open(out / "image_lesions.png").size == (64, 64)
    assert Image.open(out / "series_overlay.png").mode == "RGB"

    truth = draw_patient([2000, 0], diseased=True, slices=8, size=64).lungs
    expected = nib.load(write_nifti(tmp_path / "truth.nii.gz", truth, axes="SPR"))
    lungs, lesions = (nib.load(out / f"volume_{kind}.nii.gz") for kind in ("lungs", "lesions"))
    np.testing.assert_allclose(lungs.affine, expected.affine)
    marked, true = lungs.get_fdata(), expected.get_fdata()
    assert 2 * (marked * true).sum() / (marked + true).sum() > 0.85
    assert scans["lesion_share"][2] == pytest.approx(
        lesions.get_fdata().sum() / marked.sum(), abs=1e-6
    )


def test_a_unet_run_reports_dice_and_serves_as_a_region(trained_unet, trained, tmp_path):
    metrics = metrics_of(trained_unet)
    assert metrics["slice"]["lung_dice"]["value"] > 0.85
    assert {"lesion_dice", "lesion_mean_iou", "lesion_boundary_f1"} <= set(metrics["slice"])
    assert covnet.evaluate(trained_unet)["slice"] == metrics["slice"]

    region = {"model.branches.hu": {"region": "lungs", "mask": "unet"}, "run_dir": tmp_path}
    with pytest.raises(CovnetError, match="U-Net"):
        covnet.train(TINY, overrides=region | {"model.segmenter": trained})
    run = covnet.train(TINY, overrides=region | {"model.segmenter": trained_unet})
    inside, alone = covnet.load(run).network.unet, covnet.load(trained_unet).unet
    torch.testing.assert_close(inside.state_dict(), alone.state_dict(), rtol=0, atol=0)


def test_a_unet_is_scored_on_volumes_with_lesion_masks_alone(trained_unet, tmp_path):
    for seed in range(2):
        phantom = draw_patient([3000, seed], diseased=True, slices=4, size=64)
        write_nifti(tmp_path / f"images/{seed}.nii.gz", phantom.slices)
        write_nifti(tmp_path / f"lesions/{seed}.nii.gz", phantom.lesions)
    metrics = covnet.evaluate(trained_unet, "data/masks.yaml", overrides={"data.root": tmp_path})
    assert (list(metrics["scan"]), metrics["counts"]["scans"]) == (["mean_lesion_dice"], 2)


@pytest.mark.parametrize("open_lungs", ["lung_area", "hog_svm"])
def test_training_on_a_hospitals_tree_leaks_no_header(open_lungs, tmp_path, capsys):
    root, rows = tmp_path / "export", ["PatientID,diagnosis"]
    for number in range(10):
        hu = phantom_hu(number, diseased=number % 2 == 1)
        hu[0][ndimage.binary_fill_holes(hu[0] > -300)] = 40  # a slice above the lungs
        write_dicom(root / f"study{number}", hu, PatientID=f"MRN77{number}", **IDENTITY)
        rows.append(f"MRN77{number},{'covid' if number % 2 else 'normal'}")
    (tmp_path / "table.csv").write_text("\n".join(rows))
    data = own_data(root, labels=str(tmp_path / "table.csv"), open_lungs=open_lungs)
    (tmp_path / "overlay").mkdir()
    configs = ["--config", as_file(TINY, tmp_path), "--config", as_file(data, tmp_path / "overlay")]
    assert main(["train", *configs, "--run_dir", str(tmp_path / "run")]) == 0

    split = pd.read_csv(tmp_path / "run/split.csv")
    assert split["scan"].nunique() == 10
    assert split["slice"].min() > 0
    assert not covnet.predict(tmp_path / "run", root / "study0").slices["pooled"][0]
    written = b"".join(contents(tmp_path / "run").values()) + "".join(capsys.readouterr()).encode()
    assert not any(text.encode() in written for text in PRIVATE)


def test_masks_in_bf16_are_those_in_fp32(trained_unet):
    full, mixed = (
        covnet.evaluate(trained_unet, overrides={"trainer.precision": precision})["slice"]
        for precision in ("32-true", "bf16-mixed")
    )
    assert full["lung_dice"]["value"] > 0.5
    assert mixed["lung_dice"]["value"] == pytest.approx(full["lung_dice"]["value"], abs=0.02)
