import pytest
import torch

from covnet.descriptors import DESCRIPTORS


@pytest.mark.parametrize("name", DESCRIPTORS)
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.zeros(64, 64), ValueError, r"\(B, 1, H, W\), got \(64, 64\)"),
        (torch.zeros(1, 3, 64, 64), ValueError, r"\(B, 1, H, W\), got \(1, 3, 64, 64\)"),
        (torch.zeros(0, 1, 64, 64), ValueError, "empty batch"),
        (torch.zeros(1, 1, 64, 64, dtype=torch.uint8), TypeError, "floating-point.*uint8"),
        (torch.zeros(1, 1, 64, 64).numpy(), TypeError, "torch.Tensor, got ndarray"),
    ],
)
def test_wrong_images(name, x, error, message):
    with pytest.raises(error, match=message):
        DESCRIPTORS[name]()(x)


@pytest.mark.parametrize(
    ("name", "side"),
    {"hu": 1, "hog": 28, "lbp": 3, "daisy": 31, "sfta": 2, "surf": 29, "nhr": 1}.items(),
)
def test_the_smallest_image_works_and_a_smaller_one_is_refused(name, side):
    module = DESCRIPTORS[name]()
    assert module(torch.ones(1, 1, side, side)).isfinite().all()
    with pytest.raises(ValueError, match=f"at least {side}x{side} pixels, got 64x{side - 1}"):
        module(torch.ones(1, 1, 64, side - 1))


@pytest.mark.parametrize(
    ("name", "option", "value", "error"),
    [
        ("hog", "orientations", 0, ValueError),
        ("hog", "pixels_per_cell", [4, 4, 4], ValueError),
        ("hog", "cells_per_block", [2, 1.5], TypeError),
        ("lbp", "points", 25, ValueError),
        ("lbp", "radius", 0, ValueError),
        ("lbp", "radius", "1", TypeError),
        ("daisy", "normalization", "l3", ValueError),
        ("daisy", "grid", [0, 2], ValueError),
        ("sfta", "thresholds", 9, ValueError),
        ("surf", "points", True, TypeError),
        ("surf", "threshold", float("nan"), ValueError),
        ("nhr", "size", 2, ValueError),
    ],
)
def test_wrong_options_are_named_when_the_module_is_built(name, option, value, error):
    with pytest.raises(error, match=f"{option} must"):
        DESCRIPTORS[name](**{option: value})
