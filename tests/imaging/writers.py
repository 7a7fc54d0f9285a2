"""Writers of the formats that `tests.scans` lacks. They take HU as those do."""

import nibabel as nib
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset, uid

from tests.scans import write_dicom, write_nifti

_GROUPS = {
    "PlanePositionSequence": ["ImagePositionPatient"],
    "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    "PlaneOrientationSequence": ["ImageOrientationPatient"],
    "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
}


def write_with_itk(path, hu, *, axes="LAS", compress=False):
    """Write any of ITK's formats, chosen by the suffix."""
    nifti = write_nifti(path.with_name(".between.nii"), hu, axes=axes)
    image = sitk.ReadImage(nifti)
    for key in image.GetMetaDataKeys():
        image.EraseMetaData(key)
    sitk.WriteImage(image, path, compress)
    nifti.unlink()
    return path


def series_in_itk(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))


def write_unoriented(path, hu, axes, affine=None):
    """Write a NIfTI file whose voxels run along `axes`, with an affine that does not say so."""
    voxels = np.asarray(nib.load(write_nifti(path, hu, axes=axes), mmap=False).dataobj)
    nib.Nifti1Image(voxels, affine).to_filename(path)
    return path


def write_enhanced(folder, hu, order=None, **options):
    """Write one Enhanced CT file, with the slices of `write_dicom` as frames in any `order`."""
    files = write_dicom(folder, hu, **options)
    slices = [pydicom.dcmread(files[i]) for i in (range(len(files)) if order is None else order)]
    for file in files:
        file.unlink()

    def groups(data, names):
        found = Dataset()
        for name in names:
            item = Dataset()
            item.update({key: data.pop(key).value for key in _GROUPS[name] if key in data})
            setattr(found, name, [item])
        return found

    first, names = slices[0], list(_GROUPS)
    first.PerFrameFunctionalGroupsSequence = [groups(data, names[:2]) for data in slices]
    first.SharedFunctionalGroupsSequence = [groups(first, names[2:])]
    first.SOPClassUID = first.file_meta.MediaStorageSOPClassUID = uid.EnhancedCTImageStorage
    first.NumberOfFrames = len(slices)
    first.PixelData = b"".join(data.PixelData for data in slices)
    first.save_as(files[0])
    return files[0]


def fresh_uids(*keywords):
    """An `edit` for `write_dicom` that gives each slice its own value of each tag."""

    def edit(data, index):
        for key in keywords:
            own = uid.generate_uid(entropy_srcs=[data.SOPInstanceUID, key])
            setattr(data, key, 100 + index if key == "SeriesNumber" else own)

    return edit
