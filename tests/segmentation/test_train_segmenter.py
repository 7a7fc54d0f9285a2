import sys

import pytest
import torch
from PIL import Image

from covnet.data.phantom import draw_patient
from covnet.segmentation import UNetSpec, builtin_masker
from scripts import annotated, train_segmenter
from scripts.sampling import Sampler


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command on phantoms with a tiny U-Net; returns the names of the scans it used."""
    volumes = []
    for number in (1, 2):
        patient = draw_patient(number, diseased=True, slices=3, size=48)
        masks = torch.stack([torch.tensor(patient.lungs), torch.tensor(patient.lesions)], 1)
        slices = torch.tensor(patient.slices)[:, None] / 255
        volumes.append(annotated.Annotated(f"patient_{number}", slices, masks, number == 1))
        split = "test" if number == 1 else "train"
        layers = {"images": patient.slices, "lungs": patient.lungs, "lesions": patient.lesions}
        for kind, pixels in layers.items():
            (folder := tmp_path / "lesions" / split / kind).mkdir(parents=True)
            Image.fromarray(pixels[0]).save(folder / f"{split}.png")
    (tmp_path / "medseg").mkdir()
    used = set()

    def sampler(volumes, images, *settings):
        used.update(scan.name for scan in volumes + images)
        return Sampler(volumes, images, *settings)

    stages = [
        train_segmenter.Stage(name, name == "all", 2, 1e-3, 1, 2, 1) for name in ("held", "all")
    ]
    changes = {
        "read_volumes": lambda data: volumes,
        "Sampler": sampler,
        "STAGES": stages,
        "UNET": UNetSpec(encoder="test_resnet", pretrained=False, depth=3, width=4),
        "VIEW_BATCHES": 1,
        "BUILTIN_WEIGHTS": tmp_path / "builtin.ckpt",
    }
    for name, value in changes.items():
        monkeypatch.setattr(train_segmenter, name, value)
    monkeypatch.setattr("scripts.sampling._DRAWINGS", 2)
    monkeypatch.setattr("scripts.view_stage._STEPS", 2)
    monkeypatch.setenv("COVNET_DATA", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        used.clear()
        monkeypatch.setattr(sys, "argv", ["train_segmenter", *arguments])
        train_segmenter.main()
        return used

    yield run
    torch.set_flush_denormal(False)


def test_test_patients_are_held_out_and_a_continued_run_equals_a_straight_one(command, tmp_path):
    shipped = tmp_path / "builtin.ckpt"
    assert command("--hold-out", "held.ckpt") == {"patient_2", "train.png"}
    assert not shipped.exists()
    assert command() == {"patient_1", "patient_2", "train.png", "test.png"}
    continued = builtin_masker(shipped).state_dict()
    held = builtin_masker(tmp_path / "held.ckpt").state_dict()
    assert not torch.equal(continued["unet.head.0.bias"], held["unet.head.0.bias"])
    command("--stages", "again")
    torch.testing.assert_close(builtin_masker(shipped).state_dict(), continued, atol=0, rtol=0)
