"""The manual's examples and commands, run on generated data with shrunken models."""

import doctest
import re
import shlex
import shutil
import sys
from pathlib import Path
from pydoc import locate
from runpy import run_path

import numpy as np
import pytest
import yaml
from onnxruntime import InferenceSession

import covnet
from covnet.cli import main
from covnet.config.merging import leaves, read_config, stack
from covnet.config.recipes import BUNDLED
from covnet.config.settings import Settings
from covnet.training import Classifier
from tests.runs import (
    ROOT,
    TINY,
    metrics_of,
    phantom_hu,
    write_built_in_sets,
    write_class_folders,
    write_images,
)
from tests.scans import write_dicom, write_nifti

FILES = (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
PAGES = {f"{path.parent.name}/{path.stem}": path for path in FILES[1:]} | {"README": FILES[0]}
PROGRAMS = {"covnet ": "", "python train.py ": "train ", "python evaluate.py ": "evaluate "}
# The results' commands need the real data; benchmarks/tests checks that they parse.
ELSEWHERE = ("results/papers", "guide/extending")
CHANGES = {
    "--trainer.devices=4": "--trainer.devices=1",
    "--trainer.max_epochs=200": "--trainer.max_epochs=3",
    "--seeds=5": "--seeds=1",
}
QUICK = {
    "trainer": {"max_epochs": 1, "limit_train_batches": 1},
    "data": {"canvas.size": 56, "folds": 3},
    "report": TINY["report"],
}
UNTRAINED = {"name": "test_resnet", "pretrained": False}
SMALLER = {
    "vgg16_hu.yaml": {"model.backbone": UNTRAINED},
    "flagship.yaml": {
        "model.backbone": UNTRAINED | {"stages": [3]},
        "model.branches.texture.options": {"size": 56, "scales": 1},
    },
    "one_hospital.yaml": {
        "model.backbone": UNTRAINED | {"stages": [3], "size": 56},
        "model.branches.lesions": None,
        "model.branches.texture.options.size": 56,
    },
    "texture.yaml": {"model.branches.texture.options.size": 56},
    "demo.yaml": {"data": {"people": 16, "depth": 2, "canvas.size": 80}},
    "unet_resnet18.yaml": {
        "model": {"unet.pretrained": False, "optimizer.pretrained_lr": 1e-5},
        "data": TINY["data"],
    },
}
HIDDEN_BY_PYTHON = (DeprecationWarning, PendingDeprecationWarning, ResourceWarning)


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)
    return [text for kind, text in found if kind == language]


def commands(page):
    return [
        shlex.split(command + line.removeprefix(program), comments=True)
        for line in "".join(blocks(page, "")).splitlines()
        for program, command in PROGRAMS.items()
        if line.startswith(program)
    ]


def write_local_scans(negative):
    """Five new patients of each class, under the name that the model has for the negative one."""
    for number in range(10):
        folder = Path("local_scans", (negative, "covid")[number % 2], f"local{number}")
        write_images(folder, 700 + number, ["0.png"], diseased=number % 2 == 1)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """What the manual's reader is taken to have. A local recipe hides the bundled one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COVNET_DATA", str(tmp_path / "data"))
    write_built_in_sets(tmp_path / "data")
    patients = sorted(write_class_folders(tmp_path / "my_scans", patients=9).glob("*/*"))
    rows = [
        f"{at.parent.name}/{at.name},{at.parent.name},H{n % 3},{40 + n % 7},{'FM'[n % 2]}"
        for n, at in enumerate(patients)
    ]
    (tmp_path / "my_scans/cohort.csv").write_text("\n".join(["path,label,hospital,age,sex", *rows]))
    write_class_folders(tmp_path / "other_scans", ("normal", "paraseptal"), patients=5, size=56)
    write_nifti(tmp_path / "scan.nii.gz", phantom_hu(0))
    write_dicom(tmp_path / "export/case_1", phantom_hu(1))
    for name, changes in SMALLER.items():
        config = stack([read_config(BUNDLED / name), QUICK, changes])
        (tmp_path / name).write_text(yaml.safe_dump(config))
    return tmp_path


@pytest.mark.parametrize("page", [p for p in PAGES if commands(p) and p not in ELSEWHERE])
def test_commands_succeed(page, workspace, trained, trained_unet, capsys):
    shutil.copytree(trained, "RUN")
    shutil.copytree(trained_unet, "UNET_RUN")
    write_local_scans("normal" if page == "README" else "non-covid")
    if any("OTHER_RUN" in words for words in commands(page)):
        covnet.train(TINY, overrides={"model.backbone": None, "run_dir": "OTHER_RUN"})
    for words in commands(page):
        assert main([CHANGES.get(word, word) for word in words]) == 0, capsys.readouterr().err


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") and p not in ELSEWHERE])
def test_examples_run_without_warnings(page, workspace, recwarn):
    for example in blocks(page, "python"):
        exec(example, {"__name__": "example"})
    # A stock Trainer gives its usual advice, on loader workers and the like.
    stock = any("Trainer(" in example for example in blocks(page, "python"))
    shown = [
        warning
        for warning in recwarn
        if not issubclass(warning.category, HIDDEN_BY_PYTHON)
        and not (stock and "pytorch_lightning" in warning.filename)
    ]
    assert [str(warning.message) for warning in shown] == []


@pytest.mark.filterwarnings("ignore:::pytorch_lightning.*")  # a stock Trainer's advice
@pytest.mark.parametrize("documented", [covnet.train, covnet.predict, covnet.adapt, Classifier])
def test_a_docstrings_example_runs_with_the_readers_files(documented, workspace, trained):
    """The doctests skip the lines that read or write files."""
    shutil.copytree(trained, "RUN")
    write_local_scans("non-covid")
    names, examples = {"Classifier": Classifier}, doctest.DocTestParser().get_examples
    assert examples(documented.__doc__)
    for example in examples(documented.__doc__):
        if example.want:
            assert repr(eval(example.source, names)) == example.want.strip()
        else:
            exec(example.source, names)


def test_the_parts_of_the_manual_are_short_and_reach_the_onnx_file(workspace, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for text in blocks("guide/extending", "python"):
        name, _, content = text.removeprefix("# ").partition("\n")
        (workspace / name).write_text(content)
        assert max(len(part.strip().splitlines()) for part in content.split("\n\n\n")) < 20
    for n in range(12):
        write_images(workspace / "clinic", n, [f"p{n}_{('covid', 'normal')[n % 2]}_0.png"])
    for words in commands("guide/extending"):
        assert main(words) == 0
    assert metrics_of(workspace / "runs/mine")["features"]["bands"] == 4
    assert "product fusion" in (workspace / "runs/mine/paper/methods.txt").read_text()
    model = covnet.load("runs/mine")
    slices = model.canvas(covnet.read_scan("scan.nii.gz").slices)
    (found,) = InferenceSession("model/model.onnx").run(None, {"slices": slices.numpy()})
    np.testing.assert_allclose(found, model(slices).softmax(1).detach(), atol=1e-4)


def test_every_setting_that_the_manual_names_exists():
    text = "".join(path.read_text("utf-8") for path in (*PAGES.values(), ROOT / "CHANGELOG.md"))
    named = set(re.findall(r"--(data|model|report|trainer|wandb)\.(\w+)", text))
    config = Settings(["data/folder.yaml"]).config
    assert ("wandb", "mode") in named
    assert [f"{section}.{key}" for section, key in named if key not in config[section]] == []


def test_the_reference_has_every_setting():
    rows = run_path(str(ROOT / "docs/generated.py"))["rows"]
    classes = re.findall(r"{settings} (\S+)", PAGES["reference/settings"].read_text("utf-8"))
    described = {name for kind in classes for name, _, text in rows(locate(kind)) if text}
    for recipe in ("learned_window.yaml", "unet.yaml", "data/folder.yaml", "data/phantoms.yaml"):
        config = Settings([recipe]).config
        config["model"].pop("branches", None)
        names = {key.rpartition(".")[2] for key, _ in leaves(config) if "trainer." not in key}
        assert names - described <= {"name", "pretrain"}


def test_the_guide_is_short():
    guide = [path.read_text("utf-8") for name, path in PAGES.items() if name.startswith("guide/")]
    assert 0 < len(" ".join(guide).split()) <= 9000


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")
    ):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
