import numpy as np
import pydicom
import pytest
from pydicom.encaps import encapsulate
from scipy.ndimage import gaussian_filter

from covnet.imaging import UnreadableError, find_scans, read_scan
from tests.imaging.chests import whole_chest
from tests.scans import write_dicom

CHEST = whole_chest(shape=(16, 48, 48))
THIN = whole_chest(1, shape=(32, 48, 48))
ABDOMEN = np.concatenate([CHEST[11:], *[CHEST[-1:]] * 30])
ON_FOAM = np.pad(ABDOMEN, [(0, 0), (0, 16), (0, 0)], constant_values=-850)
ON_FOAM[:, [48, -1]] = ON_FOAM[:, 48:, [0, -1]] = 200
HALF_STEP = {"spacing": (2.5, 0.8, 0.7)}


def write_study(folder, best, other, other_hu):
    write_dicom(folder / "other", other_hu, StudyInstanceUID="1.2", SeriesNumber=1, **other)
    return write_dicom(folder / "best", CHEST, StudyInstanceUID="1.2", SeriesNumber=2, **best)


@pytest.mark.parametrize(
    ("best", "other", "other_hu"),
    [
        ({"BodyPartExamined": "ABDOMEN"}, {}, CHEST[8:9]),
        ({"BodyPartExamined": "WHOLEBODY"}, {"BodyPartExamined": "CHEST"}, CHEST[8:9]),
        ({}, {}, ABDOMEN),
        ({}, {}, ON_FOAM),
        ({"RescaleIntercept": None}, {"BodyPartExamined": "CHEST"}, ABDOMEN),
        ({"ConvolutionKernel": "B30f"}, {"ConvolutionKernel": "B70f"}, CHEST[6:10]),
        ({"RescaleType": "HU"}, {"RescaleType": "MGML"} | HALF_STEP, THIN),
        ({}, {"RescaleType": "100ug/cm3"} | HALF_STEP, THIN),
        ({}, {"RescaleType": "US"} | HALF_STEP, THIN),
        ({}, {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_SPECIFIC"]} | HALF_STEP, THIN),
        *(
            ({"ConvolutionKernel": sharp}, {"ConvolutionKernel": soft} | HALF_STEP, THIN)
            for sharp, soft in [
                ("B70f", "B31f"),
                (["Bl57d", "3"], ["Br40d", "3"]),
                ("LUNG", "BONE"),
                ("BONEPLUS", "STANDARD"),
                ("FC51", "FC08"),
                ("YB", "B"),
            ]
        ),
    ],
)
def test_the_series_in_hu_that_shows_the_lungs_best_is_read(tmp_path, best, other, other_hu):
    write_study(tmp_path, best, other, other_hu)
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], CHEST)
    assert [path.name for path, _ in find_scans(tmp_path).left_out] == ["other"]


def test_without_kernel_names_the_sharper_series_is_read(tmp_path):
    sharp = whole_chest(shape=CHEST.shape, noise=150)
    write_dicom(tmp_path, gaussian_filter(THIN, (0, 1, 1)), name="a{}", SeriesNumber=1, **HALF_STEP)
    write_dicom(tmp_path, sharp)
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], sharp)


def test_a_map_alone_is_refused(tmp_path):
    write_dicom(tmp_path, CHEST, RescaleType="MGML")
    with pytest.raises(UnreadableError, match="only a map that is not in HU"):
        read_scan(tmp_path)


def test_no_lesser_series_stands_in_for_one_that_cannot_be_decoded(tmp_path):
    def edit(data, _):
        data.file_meta.TransferSyntaxUID = pydicom.uid.MPEG2MPML
        data.PixelData = encapsulate([bytes(64)])

    write_study(tmp_path, {"edit": edit}, {}, CHEST[8:9])
    with pytest.raises(UnreadableError, match=r"best.*cannot be decoded"):
        read_scan(tmp_path)
