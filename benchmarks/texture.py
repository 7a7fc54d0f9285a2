"""Time the descriptors that take a mask, on one thread, and compare them with pyradiomics.

It takes the lungs of the 512² slices in `dicom/` under COVNET_DATA.
`docs/reference/contributing.md` says how to install pyradiomics.
"""

import logging
import os
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK
import timm
import torch
from radiomics.firstorder import RadiomicsFirstOrder
from radiomics.glcm import RadiomicsGLCM
from radiomics.imageoperations import checkMask, cropToTumorMask

from benchmarks.measure import markdown_table, seconds
from benchmarks.stored import keep
from covnet import read_scan
from covnet.descriptors import GLCM, FirstOrder, Texture
from covnet.imaging import Canvas
from covnet.segmentation import builtin_masker

SLICES = slice(10, 18)
# pyradiomics's names of features that do not depend on where its levels start.
SAME = {
    **{"Contrast": "cm_contrast", "Correlation": "cm_corr", "JointEntropy": "cm_joint_entr"},
    **{"ClusterShade": "cm_clust_shade", "Imc1": "cm_info_corr1", "Imc2": "cm_info_corr2"},
    **{"Idm": "cm_inv_diff_mom", "SumEntropy": "cm_sum_entr", "DifferenceVariance": "cm_diff_var"},
    **{"Skewness": "stat_skew", "Entropy": "ih_entropy", "Uniformity": "ih_uniformity"},
}


def pyradiomics(image: SimpleITK.Image, mask: SimpleITK.Image) -> dict[str, float]:
    """Return its first-order and GLCM features, without the maximal correlation, which we lack."""
    image, mask = cropToTumorMask(image, mask, checkMask(image, mask)[0])
    values = {}
    for kind in (RadiomicsFirstOrder, RadiomicsGLCM):
        features = kind(image, mask, binWidth=8)
        for name, is_deprecated in features.getFeatureNames().items():
            if not is_deprecated and name != "MCC":
                features.enableFeatureByName(name)
        values |= features.execute()
    return values


def main() -> None:
    """Measure and store the table."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    logging.getLogger("radiomics").setLevel(logging.ERROR)
    x = (read_scan(Path(os.environ["COVNET_DATA"], "dicom")).slices[SLICES] * 255).round() / 255
    lungs = builtin_masker().segment(x)[0][:, None].float()
    pairs = [
        [SimpleITK.GetImageFromArray(plane[0].numpy()) for plane in pair]
        for pair in zip((x * 255).round().short(), lungs.byte(), strict=True)
    ]
    modules, resnet = (FirstOrder(), GLCM()), timm.create_model("resnet50").eval()
    colour = torch.rand(len(x), 3, 224, 224).contiguous(memory_format=torch.channels_last)
    works = {
        "pyradiomics": lambda: [pyradiomics(*pair) for pair in pairs],
        "`first_order` and `glcm`": lambda: [module(x, lungs) for module in modules],
        "ResNet50 at 224², float32": partial(resnet.to(memory_format=torch.channels_last), colour),
        **{
            f"`texture` on a canvas of {side}": partial(Texture(), *map(Canvas(side), (x, lungs)))
            for side in (224, 448)
        },
    }
    # In turns, so that a machine whose speed drifts slows all alike.
    times = np.median([list(map(seconds, works.values())) for _ in range(3)], 0) / len(x)
    peers = (0, 0, 2, 2, 2)
    rows = [
        [name, f"{1e3 * time:.1f}", f"{times[peer] / time:.1f}×"]
        for name, time, peer in zip(works, times, peers, strict=True)
    ]
    theirs, ours = (work() for work in list(works.values())[:2])
    ours = dict(zip(FirstOrder.names + GLCM.names, torch.cat(ours, 1).T.numpy(), strict=True))
    gap = max(np.abs([row[a] for row in theirs] / ours[b] - 1).max() for a, b in SAME.items())
    rows.append(
        [f"The largest relative difference in {len(SAME)} common features: {gap:.0e}", "", ""]
    )
    keep("texture", markdown_table(["work", "ms a slice", "speed-up"], rows))


if __name__ == "__main__":
    main()
