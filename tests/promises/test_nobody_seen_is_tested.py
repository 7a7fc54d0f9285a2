"""Nobody is tested whom any part of the model has seen, or else the result is `unverified`."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import covnet
from covnet import CovnetError
from covnet.data.phantom import draw_patient
from covnet.data.sets import Folder
from tests.cohorts import MARKER, mediastinal, write_cohort
from tests.runs import TINY, TINY_UNET, metrics_of, own_data

QUICK = {"data": {"canvas.size": 32, "batch_size": 8}, "trainer.max_epochs": 1}
CNN = {"model": {"backbone": {"name": "test_resnet", "pretrained": False}}}
BASE = {key: TINY[key] for key in ("trainer", "report")}
PEOPLE = 12


def write_people(root, first, visit=0):
    """People with masks. Another visit has other pixels, so only the ids tell who is who."""
    rows = []
    for number in range(first, first + PEOPLE):
        phantom = draw_patient([number, visit], diseased=bool(number % 2), slices=1, size=48)
        layers = {
            "": phantom.slices,
            "_lungs": phantom.lungs * 255,
            "_lesions": phantom.lesions * 255,
        }
        root.mkdir(parents=True, exist_ok=True)
        for suffix, pixels in layers.items():
            Image.fromarray(np.uint8(pixels[0])).save(root / f"{number}{suffix}.png")
        rows.append((f"{number}.png", ("normal", "covid")[number % 2], f"MRN{70000 + number}"))
    pd.DataFrame(rows, columns=["path", "label", "patient"]).to_csv(
        root / "labels.csv", index=False
    )
    return own_data(root, folds=3)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Three hospitals' data, a later visit of the first one's patients, and runs on that first."""
    folder = tmp_path_factory.mktemp("world")
    data = {name: write_people(folder / name, at * 20) for at, name in enumerate(["a", "b", "c"])}
    data["a, later"] = write_people(folder / "later", 0, visit=1)
    covnet.train(BASE, CNN, data["a"], QUICK, {"run_dir": str(folder / "cnn")})
    covnet.train(TINY_UNET, data["a"], QUICK, {"run_dir": str(folder / "unet")})
    shutil.copy(folder / "cnn/best.ckpt", folder / "lone.ckpt")
    shutil.copy(folder / "unet/best.ckpt", folder / "lone_unet.ckpt")
    return folder, data


def backbone(path):
    return {"model.backbone.weights": str(path)}


def segmenter(path):
    return {"model.segmenter": str(path), "model.branches.hu": {"region": "lungs", "mask": "unet"}}


KNOWN_ORIGINS = {
    "a run": lambda folder: backbone(folder / "cnn"),
    "a run's checkpoint": lambda folder: backbone(folder / "cnn/last.ckpt"),
    "a segmenter": lambda folder: segmenter(folder / "unet"),
    "a run, through a stage": lambda folder: backbone(folder / "cnn") | {"model.pretrain": {}},
}
UNKNOWN_ORIGINS = {
    "a lone checkpoint": lambda folder: backbone(folder / "lone.ckpt"),
    "a lone segmenter": lambda folder: segmenter(folder / "lone_unet.ckpt"),
}


def seen_by(run):
    split = pd.read_csv(run / "split.csv")
    return set(split["patient"][split["part"].isin(["train", "val"])])


def start(command, origin, data, folder, **settings):
    return command(BASE, CNN, data, QUICK, origin, settings, {"run_dir": str(folder)})


@pytest.mark.parametrize("visit", ["a", "a, later"])
@pytest.mark.parametrize("command", [covnet.train, covnet.crossval])
@pytest.mark.parametrize("origin", KNOWN_ORIGINS)
def test_a_new_run_does_not_test_them(origin, command, visit, world, tmp_path):
    folder, data = world
    other_fold = {"data.fold": 1} if command is covnet.train else {}
    with pytest.raises(CovnetError, match="were trained on"):
        start(command, KNOWN_ORIGINS[origin](folder), data[visit], tmp_path / "run", **other_fold)
    assert not (tmp_path / "run").exists()


def test_the_same_split_may_be_trained_on_further(world, tmp_path):
    folder, data = world
    run = start(covnet.train, backbone(folder / "cnn"), data["a"], tmp_path)
    assert metrics_of(run)["protocol"] == "patient"


@pytest.mark.parametrize("origin", KNOWN_ORIGINS)
def test_they_stay_known_when_the_earlier_runs_are_gone(origin, world, tmp_path):
    folder, data = world
    for name in ("cnn", "unet"):
        shutil.copytree(folder / name, tmp_path / "gone" / name)
    child = start(covnet.train, KNOWN_ORIGINS[origin](tmp_path / "gone"), data["b"], tmp_path / "b")
    shutil.rmtree(tmp_path / "gone")
    assert metrics_of(child)["protocol"] == "patient"
    models = [child, *child.glob("stage-*")]
    if origin == "a run":
        models.append(start(covnet.train, backbone(child), data["c"], tmp_path / "c"))
    seen = seen_by(folder / "cnn")
    assert seen == seen_by(folder / "unet")
    for model in models:
        result = covnet.evaluate(model, data["a, later"])
        assert (result["protocol"], result["counts"]["patients"]) == (
            "external",
            PEOPLE - len(seen),
        )
    shutil.rmtree(child / "inherited")
    assert covnet.evaluate(child, data["a, later"])["protocol"] == "unverified"


@pytest.mark.parametrize("origin", UNKNOWN_ORIGINS)
def test_weights_of_unknown_patients_make_every_result_unverified(origin, world, tmp_path):
    folder, data = world
    command = covnet.crossval if origin == "a lone checkpoint" else covnet.train
    run = start(command, UNKNOWN_ORIGINS[origin](folder), data["a"], tmp_path / "run")
    results = [metrics_of(run), covnet.evaluate(run), covnet.evaluate(run, data["b"])]
    assert [result["protocol"] for result in results] == ["unverified"] * 3


@pytest.mark.parametrize("name", ["best.ckpt", "pretrained.ckpt"])
def test_a_checkpoint_in_another_runs_folder_does_not_get_its_patients(name, world, tmp_path):
    folder, data = world
    other = start(covnet.train, {}, data["b"], tmp_path / "other")
    shutil.copy(folder / "lone.ckpt", other / name)
    assert covnet.evaluate(other / name, data["a"])["protocol"] == "unverified"
    run = start(covnet.train, backbone(other / name), data["a"], tmp_path / "run")
    assert metrics_of(run)["protocol"] == "unverified"


def test_a_run_of_format_3_inherits_from_the_run_that_it_names(world, tmp_path):
    folder, data = world
    child = start(covnet.train, backbone(folder / "cnn"), data["b"], tmp_path)
    (child / "sources.json").unlink()
    shutil.rmtree(child / "inherited")
    tested = covnet.evaluate(child, data["a"])["counts"]["patients"]
    assert tested == PEOPLE - len(seen_by(folder / "cnn"))


@pytest.fixture
def visits(tmp_path):
    """A table with two rows for each of twelve patients."""
    number = np.repeat(np.arange(PEOPLE), 2)
    rows = {"patient": [f"MRN{70000 + n}" for n in number], "marker": np.arange(2 * PEOPLE) % 7}
    root = write_cohort(
        tmp_path / "scans", rows | {"label": np.where(number % 2, "covid", "normal")}
    )

    def train(edit, **data):
        edit(pd.read_csv(root / "labels.csv")).to_csv(root / "edited.csv", index=False)
        data = own_data(root, labels="edited.csv", folds=3, **data)
        return covnet.train(MARKER, data, overrides={"run_dir": tmp_path / "run"})

    return train


def test_ids_that_stand_only_on_a_patients_first_row_are_refused(visits):
    with pytest.raises(CovnetError, match=r"(?s)patient is empty in 12 row.*row 3\n.*row 5\n"):
        visits(lambda t: t.assign(patient=t["patient"].mask(t["patient"].duplicated())))


@pytest.mark.parametrize(
    "heading", ["Patienten-Nr.", "MRN", "ID", "N° patient", "Case no.", "pt_id"]
)
def test_ids_under_another_heading_are_not_ignored(heading, visits):
    def renamed(table):
        return table.rename(columns={"patient": heading})

    with pytest.raises(CovnetError, match=r"seems to hold patient ids.*--data\.columns\.patient"):
        visits(renamed)
    split = pd.read_csv(visits(renamed, columns={"patient": heading}) / "split.csv")
    assert split.groupby("patient")["part"].nunique().tolist() == [1] * PEOPLE


@pytest.mark.parametrize(
    ("heading", "values"),
    [
        ("Patient age", np.arange(24) // 2),
        ("Hospital ID", np.arange(24) // 2),
        ("ID", np.arange(24)),
    ],
)
def test_other_columns_and_row_numbers_are_not_taken_for_ids(heading, values, tmp_path):
    rows = {"label": ["covid", "normal"] * PEOPLE, heading: values}
    data = Folder(str(write_cohort(tmp_path, rows)))
    assert [item.patient for item in data.identify(data.found.items)] == [None] * 24


@pytest.mark.parametrize(("fold", "is_trained_on"), [(0, True), (2, False)])
def test_only_a_training_hospitals_window_is_accepted_by_the_model(fold, is_trained_on, tmp_path):
    number = np.arange(36)
    rows = {"patient": [f"MRN{70000 + n}" for n in number], "marker": number % 7}
    rows |= {"label": np.where(number % 2, "covid", "normal"), "site": np.repeat([*"ABC"], 12)}
    root = write_cohort(tmp_path / "scans", rows)
    for path in (root / f"{n}.png" for n in number[24:]):
        Image.fromarray(mediastinal(np.array(Image.open(path)))).save(path)
    data = own_data(root, group="site", fold=fold)
    run = covnet.train(MARKER, data, overrides={"run_dir": tmp_path / "run"})
    failures = covnet.predict(run, root / "labels.csv").failures
    assert len(failures) == (0 if is_trained_on else 12)
    assert all("lung window" in failure for failure in failures)
