import pickle
import subprocess
import sys

import pytest
from PIL import Image

from covnet.errors import CovnetError
from covnet.imaging import find_scans, read_scan
from tests.scans import chest_hu, write_dicom, write_nifti


def fill(root, names, content=b"\x01\x02"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def test_a_mixed_tree_is_accounted_for_in_natural_order(tmp_path):
    images = ["a/Covid (2).png", "a/covid (3).JPG", "a/Covid (10).png", "a 2/1.tif"]
    litter = [".DS_Store", "a/._1.png", "a/Thumbs.db", "__MACOSX/1.png", ".ipynb_checkpoints/1.png"]
    harmless, unreadable = ["a.zip", "labels.csv"], ["b.zip", "c.heic", "d.nrrd", "e.unknown"]
    fill(tmp_path, images + litter + harmless + unreadable)
    fill(tmp_path, ["LICENSE"], b"Some text.\n")
    write_dicom(tmp_path / "b9", chest_hu(), name="IM{}")
    write_nifti(tmp_path / "b10.nii.gz", chest_hu())

    found = find_scans(tmp_path)
    assert [one.path for one in found.sources] == [
        tmp_path / name for name in [*images, "b9", "b10.nii.gz"]
    ]
    assert [one.kind for one in found.sources] == ["image"] * 4 + ["dicom", "nifti"]
    assert [path.name for path, _ in found.left_out] == [*harmless, "LICENSE"]
    assert [path.name for path, _ in found.failed] == unreadable
    assert pickle.loads(pickle.dumps(found.sources)) == found.sources
    assert found.sources[0].tag("PatientID") is None


def test_links_are_followed_once_and_never_upwards(tmp_path):
    fill(tmp_path, ["tree/a/1.png", "elsewhere/2.png", "beside/3.png"])
    links = {"a/loop": "tree", "linked": "elsewhere", "up": ".", "broken.png": "nothing"}
    for name, target in links.items():
        (tmp_path / "tree" / name).symlink_to(tmp_path / target)
    found = find_scans(tmp_path / "tree")
    assert [one.path.name for one in found.sources] == ["1.png", "2.png"]
    assert [path.name for path, _ in found.left_out] == ["loop", "up"]
    assert [path.name for path, _ in found.failed] == ["broken.png"]


def test_a_missing_path_is_listed_not_raised(tmp_path):
    [(path, reason)] = find_scans(tmp_path / "absent").failed
    assert path == tmp_path / "absent"
    assert "no such file" in reason


@pytest.mark.parametrize(
    ("names", "cause"), [(["a.txt"], "holds no scan"), (["a.png", "b.png"], "holds 2 scans")]
)
def test_reading_needs_exactly_one_scan(tmp_path, names, cause):
    fill(tmp_path, names)
    with pytest.raises(CovnetError, match=cause):
        read_scan(tmp_path)


def test_images_need_neither_pydicom_nor_nibabel(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "a.png")
    script = (
        "import sys; from covnet.imaging import read_scan; read_scan(sys.argv[1]);"
        "print({'pydicom', 'nibabel', 'cv2'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.strip() == "set()"
