import pytest

from covnet import CovnetError
from covnet.config.recipes import bundled_names
from covnet.config.settings import Settings
from covnet.models import BranchSpec


def test_configs_stack_and_overrides_reach_every_depth():
    overlay = {"model": {"branches": {"hog": {"size": 128}, "lbp": {}}}}
    overrides = ["--model.backbone.name=resnet50", "--model.branches.lbp", "null"]
    overrides += ["--model.branches.hog.options.pixels_per_cell=[8,8]", "--trainer.max_epochs", "3"]
    settings = Settings(["vgg16_hu.yaml", "frozen", overlay], overrides)
    assert settings.model["backbone"] == BranchSpec("resnet50", frozen=True)
    assert settings.model["branches"] == {
        "hu": BranchSpec(),
        "hog": BranchSpec(size=128, options={"pixels_per_cell": [8, 8]}),
    }
    assert settings.trainer["max_epochs"] == 3


def test_an_overlay_replaces_the_dataset_and_keeps_the_recipe():
    own = {"data": {"name": "folder", "root": "mine", "labels": "x.csv", "positive": "ill"}}
    data = Settings(["vgg16_hu.yaml", own, "data/covid_ct.yaml"]).data
    assert (data.title, data.root, data.positive, data.published.test) == (
        "COVID-CT",
        None,
        None,
        200,
    )


def test_stored_settings_parse_to_themselves():
    stored = Settings(["vgg16_hu.yaml"], ["--model.optimizer.patience=null"]).config
    assert stored["model"]["optimizer"]["patience"] is None
    assert Settings([stored]).config == stored


@pytest.mark.parametrize("overlay", [name for name in bundled_names() if name.startswith("data/")])
def test_every_data_overlay_names_a_dataset(overlay):
    name = Settings(["demo.yaml", overlay]).config["data"]["name"]
    assert overlay.startswith(f"data/{name}") or name == "merged"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data:\n  seed: 1\ndata:\n  fold: 2\n", "line 3: 'data' is set twice"),
        ("data:\n\tseed: 1\n", "not valid YAML"),
        ("- a\n", "key: value"),
        ("", "key: value"),
        ("data: 3\n", "holds settings"),
        ("data:\n  protocl: patient\n", "Did you mean data.protocol"),
        ("modle: {balance: true}\n", "no setting 'modle"),
        ("model:\n  branches:\n    hog:\n", r"write `hog: \{\}`"),
        ("data: {name: covidct}\n", "covid_ct"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(CovnetError, match=message):
        Settings(["demo.yaml", tmp_path / "mine.yaml"])


@pytest.mark.parametrize("text", ["1", "2", "1.0"])
def test_a_count_of_batches_stays_apart_from_a_share(text):
    settings = Settings(["demo.yaml"], [f"--trainer.limit_train_batches={text}"])
    for parsed in (settings, Settings([settings.config])):
        assert str(parsed.trainer["limit_train_batches"]) == text
