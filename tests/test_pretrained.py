import pytest
import timm
import torch

from covnet.errors import CovnetError
from covnet.pretrained import create_timm

TINY = "test_resnet"


def test_a_local_file_replaces_the_download(tmp_path):
    source = timm.create_model(TINY)
    torch.save(source.state_dict(), tmp_path / "weights.pth")
    model = create_timm(TINY, pretrained=True, weights=str(tmp_path / "weights.pth"), num_classes=0)
    assert torch.equal(model.layer1[0].conv1.weight, source.layer1[0].conv1.weight)
    assert model.num_classes == 0


def test_no_file_is_read_unless_pretrained(tmp_path):
    model = create_timm(TINY, pretrained=False, weights=str(tmp_path / "gone.pth"), in_chans=1)
    assert model.conv1[0].in_channels == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnett18", "Did you mean resnet18"),
        ("resnet18.nope", "resnet18.a1_in1k"),
        ("hf-hub:someone/model", "not accepted"),
        ("local-dir:somewhere", "not accepted"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(CovnetError, match=message):
        create_timm(name, pretrained=False)


def test_bad_files(tmp_path):
    file = tmp_path / "weights.pth"
    with pytest.raises(CovnetError, match="does not exist"):
        create_timm(TINY, pretrained=True, weights=str(file))
    torch.save({"other": torch.zeros(1)}, file)
    with pytest.raises(CovnetError, match="Could not load"):
        create_timm(TINY, pretrained=True, weights=str(file))
    with pytest.raises(CovnetError, match="Could not load"):
        create_timm(TINY, pretrained=True, weights=str(file), features_only=True)


def test_an_architecture_without_weights():
    name = next(name for name in timm.list_models() if not timm.is_model_pretrained(name))
    with pytest.raises(CovnetError, match="no pretrained weights"):
        create_timm(name, pretrained=True)


def test_a_failed_download_names_the_remedy(monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    with pytest.raises(CovnetError, match=r"no network.*Set `weights` to a local file"):
        create_timm(TINY, pretrained=True)
