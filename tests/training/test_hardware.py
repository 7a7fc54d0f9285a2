import pytest
import torch

import covnet
from covnet import CovnetError
from covnet.imaging import Canvas
from covnet.inference.runtime import Runtime, native_precision
from covnet.models import BranchSpec, FusionNetwork, NetworkSpec
from covnet.segmentation import builtin_masker
from covnet.training.launch import start
from tests.runs import TINY, assert_same_weights, metrics_of

ON_GPU = {"trainer.accelerator": "gpu", "trainer.precision": None}


@pytest.mark.parametrize(
    ("major", "expected"), [(6, "32-true"), (7, "16-mixed"), (9, "bf16-mixed")]
)
def test_precision_follows_the_card(major, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    assert native_precision("cuda") == expected


@pytest.mark.parametrize(("native", "expected"), [(False, "32-true"), (True, "bf16-mixed")])
def test_precision_follows_the_cpu(native, expected, monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text("flags : avx2 avx512f" + " avx512_bf16" * native)
    monkeypatch.setattr("covnet.process.cpu._CPU_INFO", tmp_path / "cpuinfo")
    assert start({"accelerator": "cpu"}).precision == expected
    assert start({"accelerator": "cpu", "precision": 32}).precision == "32-true"


@pytest.mark.parametrize(
    "options",
    [{"devices": 4096}, {"accelerator": "gpu", "devices": 64}, {"precision": "bf16-true"}],
)
def test_what_the_machine_cannot_do_is_refused(options):
    with pytest.raises(CovnetError, match=r"trainer\.(accelerator|devices|precision)"):
        start(options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_devices_that_an_old_driver_hides_do_not_become_cpu_processes(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    for devices in (1, 4):
        with pytest.raises(CovnetError, match="Update the NVIDIA driver"):
            start({"accelerator": "auto", "devices": devices})
    assert start({"accelerator": "cpu", "devices": 1}).device.type == "cpu"


def test_no_convolution_may_round_to_tf32():
    allowed = []

    def note(module, *_):
        if isinstance(module, torch.nn.Conv2d):
            allowed.append(torch.backends.cudnn.allow_tf32)

    with torch.nn.modules.module.register_module_forward_hook(note):
        builtin_masker().segment(torch.rand(1, 1, 64, 64))
    assert set(allowed) == {False}
    with Runtime.choose("cpu").inference():
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("name", ["test_efficientnet", "mobilenetv3_small_050"])
def test_ddp_trains_a_backbone_whose_last_blocks_are_unused(name, tmp_path):
    spec = BranchSpec(name=name, pretrained=False, pooling="stages", stages=[1, 2])
    network = FusionNetwork(NetworkSpec(["a", "b"], {"backbone": spec}, Canvas(64)))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(network)
        for _ in range(2):  # the second step is the one that fails
            parallel(torch.rand(4, 1, 64, 64)).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert next(network.parameters()).grad.abs().sum() > 0


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", None])
def test_a_gpu_repeats_a_run_bit_for_bit(precision, tmp_path):
    branches = {"hog": {"size": 56}, "lbp": {}}
    overrides = ON_GPU | {
        "trainer.precision": precision,
        "model.window": {},
        "model.branches": branches,
    }
    first, second = (
        covnet.train(TINY, overrides=overrides | {"run_dir": tmp_path / n}) for n in "ab"
    )
    assert metrics_of(first)["precision"] == (precision or native_precision("cuda"))
    assert_same_weights(first / "last.ckpt", second / "last.ckpt")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("vgg16_hu.yaml", {"backbone.pretrained": False}),
        (
            "vgg16_hu.yaml",
            {"backbone.pretrained": False, "branches.texture": {}, "fusion": "gated"},
        ),
        ("demo.yaml", {"compile": True, "loss.name": "focal"}),
        ("unet_resnet18.yaml", {"unet.pretrained": False}),
        ("flagship.yaml", {"backbone.pretrained": False}),
        ("one_hospital.yaml", {"backbone.pretrained": False, "branches.lesions.pretrained": False}),
        ("cov_caf.yaml", {}),
        ("resnext101.yaml", {"backbone.name": "resnet18", "backbone.pretrained": False}),
    ],
)
def test_a_recipe_trains_at_full_size_on_a_gpu(recipe, settings, tmp_path):
    overrides = {"model": settings, "trainer.max_epochs": 2, "run_dir": tmp_path}
    run = covnet.train(recipe, "data/phantoms.yaml", overrides=ON_GPU | overrides)
    assert covnet.evaluate(run)["slice"] == metrics_of(run)["slice"]
    assert covnet.load(run)(torch.rand(1, 1, 64, 64)).isfinite().all()
