"""One volume, written in any way, reads as the same HU or is refused."""

import numpy as np
import pytest

from covnet.imaging import UnreadableError, read_scan
from tests.imaging.chests import whole_chest
from tests.imaging.compression import LOSSLESS, recompress
from tests.imaging.writers import fresh_uids, write_enhanced, write_unoriented, write_with_itk
from tests.scans import ORIENTATIONS, write_dicom, write_nifti

OFFSETS = [0, 0, 1000, 1024, 2048, 8192, 32768, -1024]
UIDS = ["SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID", "SeriesNumber"]
# Direction cosines, and how a slice is stored under them.
POSITIONS = [
    ([1, 0, 0, 0, 1, 0], lambda hu: hu),
    ([-1, 0, 0, 0, 1, 0], lambda hu: hu[:, :, ::-1]),
    ([-1, 0, 0, 0, -1, 0], lambda hu: hu[:, ::-1, ::-1]),
    ([0, 1, 0, -1, 0, 0], lambda hu: hu.transpose(0, 2, 1)[:, ::-1]),
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def write_volume(folder, hu, rng):
    offset = pick(rng, [*OFFSETS, rng.integers(1200, 1900)])
    values = (hu.astype(np.int32) + offset).astype(pick(rng, ["i4", "f4", "i2", "u2"]))
    axes, kind = pick(rng, ORIENTATIONS), rng.integers(3)
    if kind == 0:
        write_nifti(folder / pick(rng, ["a.nii", "a.nii.gz"]), values, axes=axes)
    elif kind == 1:
        write_unoriented(folder / "a.nii", values, axes, pick(rng, [None, np.eye(4)]))
    else:
        name = pick(rng, ["a.mha", "a.mhd", "a.nrrd", "a.nhdr"])
        write_with_itk(folder / name, values, axes=axes, compress=bool(rng.integers(2)))


def write_series(folder, hu, rng):
    cosines, store = pick(rng, POSITIONS)
    tags = {"ImageOrientationPatient": cosines, "RescaleIntercept": pick(rng, [-1024, -1024, 0])}
    optional = ["RescaleSlope", "RescaleIntercept", "Modality", "InstanceNumber", "SliceThickness"]
    tags |= {key: None for key in optional if rng.random() < 0.25}
    if rng.random() < 0.3:
        write_enhanced(folder, store(hu), rng.permutation(len(hu)), **tags)
        return
    edit = fresh_uids(*(key for key in UIDS if rng.random() < 0.4))
    files = write_dicom(folder, store(hu), edit=edit, **tags)
    if all(tags.get(key, 1) is not None for key in optional):
        for file in files[::5]:
            recompress(file, pick(rng, LOSSLESS))
    for file, name in zip(files, rng.permutation(len(files)), strict=True):
        file.rename(folder / f"IM{name}")


@pytest.mark.parametrize("write", [write_volume, write_series])
def test_a_volume_reads_as_the_same_hu_or_is_refused(tmp_path, write):
    cases, refused = 60, 0
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        shape = (rng.integers(14, 24), *pick(rng, [(80, 80), (72, 88)]))
        hu = whole_chest(seed, shape, noise=rng.uniform(10, 25)).clip(min=pick(rng, [-1024, -1000]))
        write(tmp_path / str(seed), hu, rng)
        try:
            scan = read_scan(tmp_path / str(seed))
        except UnreadableError:
            refused += 1
        else:
            np.testing.assert_array_equal(scan.hu[:, 0], hu, err_msg=f"seed {seed}")
    assert refused <= cases // 10
