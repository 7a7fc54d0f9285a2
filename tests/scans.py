"""Writers of generated DICOM series and NIfTI volumes.

Each takes HU of shape (N, H, W), laid out as `read_scan` returns them: head first, front up, the
patient's right on the left. Nothing here uses covnet, so the files are an independent reference.
"""

import itertools
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image
from pydicom import dcmread, uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.fileset import FileSet

SPACING = (5.0, 0.8, 0.7)  # between slices, rows and columns
ORIGIN = (-90.0, -120.0, 300.0)  # of the first voxel, in DICOM's LPS millimetres
ORIENTATIONS = [
    "".join(codes)
    for axes in itertools.permutations(["LR", "PA", "IS"])
    for codes in itertools.product(*axes)
]


def chest_hu(shape=(6, 32, 40), seed=0):
    """A noisy body with two lungs, as int16 HU. No flip or turn leaves it unchanged."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape[1:]), indexing="ij")
    hu = np.where((x / 0.9) ** 2 + (y / 0.75) ** 2 < 1, 40.0, -1000.0)
    hu[((np.abs(x) - 0.42) / 0.3) ** 2 + (y / 0.5) ** 2 < 1] = -820
    return (hu + np.random.default_rng(seed).integers(-20, 21, shape)).astype(np.int16)


def ras_affine(spacing=SPACING):
    """From (slice, row, column) to the RAS millimetres at which both writers put that voxel."""
    (dz, dy, dx), (x, y, z) = spacing, ORIGIN
    return np.array([[0, 0, -dx, -x], [0, -dy, 0, -y], [-dz, 0, 0, z], [0, 0, 0, 1]])


def write_nifti(path, hu, *, axes="LAS", spacing=SPACING, description=""):
    """Write `hu`, or a mask, with its voxel axes pointing along `axes`; return the path."""
    order = [next(i for i, pair in enumerate(["IS", "PA", "LR"]) if c in pair) for c in axes]
    voxels = np.asarray(hu).transpose(order)
    affine = ras_affine(spacing)[:, [*order, 3]]
    for axis, code in enumerate(axes):
        if code in "SAR":
            voxels = np.flip(voxels, axis)
            affine[:, 3] += affine[:, axis] * (voxels.shape[axis] - 1)
            affine[:, axis] *= -1
    image = nib.Nifti1Image(voxels.astype(np.uint8) if voxels.dtype == bool else voxels, affine)
    image.header["descrip"] = description
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
    return Path(path)


def write_dicom(folder, hu, *, spacing=SPACING, name="{:03d}.dcm", edit=None, **tags):
    """Write `hu` as one series, a file per slice, and return the files, head first.

    `tags` are DICOM keywords, such as `PatientName="Doe^Jane"`, `PatientID`, `StudyDate` or
    `SeriesDescription`; None removes a tag. Each folder is a study of a patient of its own unless
    `StudyInstanceUID` or `PatientID` say otherwise, and `SeriesNumber` tells its series apart.
    `edit(dataset, index)` may change a slice before it is saved.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    study = tags.get("StudyInstanceUID") or uid.generate_uid(entropy_srcs=[str(folder)])
    series = uid.generate_uid(entropy_srcs=[study, str(tags.get("SeriesNumber"))])
    files = []
    for index, plane in enumerate(np.asarray(hu)):
        data = Dataset()
        data.file_meta = FileMetaDataset()
        data.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        stored = (np.round(plane).clip(min=-1024) + 1024).astype(np.uint16)
        data.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
        defaults = {
            "SOPClassUID": uid.CTImageStorage,
            "SOPInstanceUID": uid.generate_uid(entropy_srcs=[series, str(index)]),
            "StudyInstanceUID": study,
            "SeriesInstanceUID": series,
            "Modality": "CT",
            "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
            "PatientID": f"P{study[-12:]}",
            "PatientName": "",
            "StudyDate": "20200401",
            "SeriesNumber": 2,
            "InstanceNumber": index + 1,
            "ImagePositionPatient": [*ORIGIN[:2], round(ORIGIN[2] - index * spacing[0], 4)],
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "PixelSpacing": list(spacing[1:]),
            "SliceThickness": spacing[0],
            "RescaleIntercept": -1024,
            "RescaleSlope": 1,
        }
        data.update({key: value for key, value in (defaults | tags).items() if value is not None})
        if edit:
            edit(data, index)
        files.append(folder / name.format(index))
        data.save_as(files[-1], enforce_file_format=True)
    return files


def write_disc(folder, files):
    """Write DICOM files as a hospital's disc, with a DICOMDIR, previews and a viewer."""
    disc = FileSet()
    for data in map(dcmread, files):
        data.StudyID, data.StudyTime = "1", "120000"
        disc.add(data)
    disc.write(folder)
    for name in ("IHE_PDI", "VIEWER"):
        (folder / name).mkdir()
    Image.fromarray((data.pixel_array // 8).astype(np.uint8)).save(folder / "IHE_PDI/I1.JPG")
    (folder / "VIEWER/VIEWER.DAT").write_bytes(bytes(range(256)))
    with zipfile.ZipFile(folder / "viewer-win32.zip", "w") as archive:
        archive.writestr("viewer.exe", b"MZ")
    return folder
