"""Compare `covnet radiomics` with pyradiomics on whole real volumes, on one thread.

It takes both lungs of the series in `dicom/` under COVNET_DATA, and repeats its slices to make
longer scans. It compares values on the lesions in `coronacases/` too.
`docs/reference/contributing.md` says how to install pyradiomics.
"""

import argparse
import logging
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK
import torch
from radiomics.featureextractor import RadiomicsFeatureExtractor
from radiomics.firstorder import RadiomicsFirstOrder
from radiomics.glcm import RadiomicsGLCM

import covnet
from benchmarks.measure import markdown_table, peak_megabytes
from benchmarks.stored import keep
from covnet.commands.region_features import Preparation, region_features
from covnet.imaging import read_hounsfield, read_mask
from covnet.segmentation import builtin_masker

LENGTHS = (30, 150, 600)
# pyradiomics's names of the features that both programs define alike.
TAGS = {
    **{"Mean": "stat_mean", "Variance": "stat_var", "Skewness": "stat_skew", "Range": "stat_range"},
    **{"Kurtosis": "stat_kurt", "Median": "stat_median", "Minimum": "stat_min"},
    **{"10Percentile": "stat_p10", "90Percentile": "stat_p90", "Maximum": "stat_max"},
    **{"InterquartileRange": "stat_iqr", "MeanAbsoluteDeviation": "stat_mad"},
    **{"RobustMeanAbsoluteDeviation": "stat_rmad", "Energy": "stat_energy"},
    **{"RootMeanSquared": "stat_rms", "Entropy": "ih_entropy", "Uniformity": "ih_uniformity"},
    **{"MaximumProbability": "cm_joint_max", "JointAverage": "cm_joint_avg"},
    **{"SumSquares": "cm_joint_var", "JointEntropy": "cm_joint_entr", "JointEnergy": "cm_energy"},
    **{"DifferenceAverage": "cm_diff_avg", "DifferenceVariance": "cm_diff_var"},
    **{"DifferenceEntropy": "cm_diff_entr", "SumAverage": "cm_sum_avg", "Correlation": "cm_corr"},
    **{"SumEntropy": "cm_sum_entr", "Contrast": "cm_contrast", "Id": "cm_inv_diff"},
    **{"Idn": "cm_inv_diff_norm", "Idm": "cm_inv_diff_mom", "Idmn": "cm_inv_diff_mom_norm"},
    **{"InverseVariance": "cm_inv_var", "Autocorrelation": "cm_auto_corr"},
    **{"ClusterTendency": "cm_clust_tend", "ClusterShade": "cm_clust_shade"},
    **{"ClusterProminence": "cm_clust_prom", "Imc1": "cm_info_corr1", "Imc2": "cm_info_corr2"},
}


def pyradiomics(image: SimpleITK.Image | str, mask: SimpleITK.Image | str) -> dict[str, float]:
    """Return its features under the IBSI's tags, from one matrix for all in-plane directions."""
    extractor = RadiomicsFeatureExtractor(
        binWidth=25, force2D=True, weightingNorm="no_weighting", additionalInfo=False
    )
    extractor.disableAllFeatures()
    kinds = {"firstorder": RadiomicsFirstOrder, "glcm": RadiomicsGLCM}
    extractor.enableFeaturesByName(
        **{key: [n for n in kind.getFeatureNames() if n in TAGS] for key, kind in kinds.items()}
    )
    values = extractor.execute(image, mask)
    features = {TAGS[name.rpartition("_")[2]]: float(value) for name, value in values.items()}
    return features | {"stat_kurt": features["stat_kurt"] - 3}


def write(folder: Path, hu: np.ndarray, mask: np.ndarray) -> list[Path]:
    """Write a scan and its mask as compressed NIfTI files."""
    paths = [folder / "scan.nii.gz", folder / "scan_lungs.nii.gz"]
    for path, voxels in zip(paths, (hu.astype(np.int16), mask.astype(np.uint8)), strict=True):
        image = SimpleITK.GetImageFromArray(voxels[::-1])
        image.SetSpacing((0.7, 0.7, 1.0))
        image.SetOrigin((-180.0, -170.0, -300.0))
        SimpleITK.WriteImage(image, path)
    return paths


def largest_difference(paths: list[Path]) -> float:
    """Return the largest relative difference between the two programs' features of a scan."""
    theirs = pyradiomics(*map(str, paths))
    # pyradiomics starts its bins at the multiple of their width that lies below the lowest voxel.
    hu_range = theirs["stat_min"] // 25 * 25, theirs["stat_max"]
    ours = covnet.radiomics(paths[0], range=hu_range).scans.iloc[0]
    return max(abs(ours[tag] - value) / max(abs(value), 1e-9) for tag, value in theirs.items())


def cpu_seconds(work: Callable[[], object]) -> float:
    """Return the processor time of one call."""
    start = time.process_time()
    work()
    return time.process_time() - start


def speed_row(paths: list[Path]) -> list[str]:
    """Time both programs on a scan in memory, and from its files."""
    scan = read_hounsfield(paths[0])
    ours = partial(region_features, scan, read_mask(paths[1], scan).numpy() > 0, Preparation())
    theirs = partial(pyradiomics, *map(SimpleITK.ReadImage, paths))
    from_files = partial(covnet.radiomics, paths[0]), partial(pyradiomics, *map(str, paths))
    works, slices = (ours, theirs, *from_files), len(scan.slices)
    # In turns, so that a machine whose speed drifts slows all alike.
    times = np.median([list(map(cpu_seconds, works)) for _ in range(3)], 0) * 1e3 / slices
    row = [str(slices)]
    for our_time, their_time in times.reshape(2, 2):
        row += [f"{our_time:.2f}", f"{their_time:.1f}", f"{their_time / our_time:.1f}×"]
    return [*row, " / ".join(f"{peak_megabytes(work):,.0f}" for work in from_files)]


def agreement_table(root: Path, folder: Path, hu: np.ndarray, lungs: np.ndarray) -> str:
    """Compare the values on the given lungs, and on the lesions of `coronacases/`."""
    lesions = []
    for path in sorted((root / "coronacases/images").iterdir()):
        scan = read_hounsfield(path)
        mask = read_mask(root / "coronacases/lesions" / path.name, scan).numpy() > 0
        lesions.append(largest_difference(write(folder, scan.hu[:, 0].numpy(), mask)))
    rows = [
        ["Both lungs of a DICOM series", f"{largest_difference(write(folder, hu, lungs)):.0e}"],
        [f"The lesions of {len(lesions)} patients", f"{max(lesions):.0e}"],
    ]
    return markdown_table(["region", f"largest relative difference in {len(TAGS)} features"], rows)


def speed_table(folder: Path, hu: np.ndarray, lungs: np.ndarray) -> str:
    """Time scans of several lengths."""
    rows = [
        speed_row(write(folder, *(x.repeat(length // len(hu), 0) for x in (hu, lungs))))
        for length in LENGTHS
    ]
    header = ["slices", "in memory: covnet", "pyradiomics", "speed-up"]
    header += ["from files: covnet", "pyradiomics", "speed-up", "peak MB: covnet / pyradiomics"]
    return markdown_table(header, rows)


def main() -> None:
    """Measure and store the tables that the command line asks for."""
    tables = ["agreement", "speed"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    options = parser.parse_args()

    torch.set_num_threads(1)
    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    logging.getLogger("radiomics").setLevel(logging.ERROR)
    root = Path(os.environ["COVNET_DATA"])
    hu = read_hounsfield(root / "dicom").hu[:, 0].numpy()
    with torch.no_grad():
        lungs = builtin_masker().segment(covnet.read_scan(root / "dicom").slices)[0].numpy()
    with tempfile.TemporaryDirectory() as folder:
        if "agreement" in options.tables:
            keep("radiomics_agreement", agreement_table(root, Path(folder), hu, lungs))
        if "speed" in options.tables:
            keep("radiomics_speed", speed_table(Path(folder), hu, lungs))


if __name__ == "__main__":
    main()
