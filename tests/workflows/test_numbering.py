"""Sites that each number their own patients."""

import nrrd
import numpy as np
import pandas as pd
import pytest

from covnet import CovnetError
from tests.cohorts import write_cohort
from tests.runs import phantom_hu, split_of, write_images
from tests.scans import write_dicom, write_nifti

CLASSES = ("normal", "covid")


def rows(ids, heading="Hospital"):
    sites = ["North"] * (len(ids) // 2) + ["South"] * (len(ids) // 2)
    labels = np.random.default_rng(0).permutation(CLASSES * (len(ids) // 2))
    return {"patient": list(map(str, ids)), heading: sites, "label": labels}


@pytest.mark.parametrize(
    ("ids", "heading"),
    [
        ([*range(1, 13), *range(1, 13)], "Hospital"),
        ([f"P{n:03}" for n in (*range(1, 13), *range(3, 15))], "study site"),
        ([*range(1001, 1013), *range(1001, 1013)], "Centre"),
    ],
)
def test_shared_ids_are_asked_about_and_can_be_settled(ids, heading, tmp_path):
    root = write_cohort(tmp_path / "in", given := rows(ids, heading))
    with pytest.raises(CovnetError, match=f"ambiguous.*numbered_within='{heading}'.*=all"):
        split_of(root, tmp_path / "refused")
    split = split_of(root, tmp_path / "apart", numbered_within=heading.lower()).set_index("path")
    expected = [f"{site}/{own}" for site, own in zip(given[heading], ids, strict=True)]
    assert split["patient"][[f"{n}.png" for n in range(24)]].tolist() == expected
    joined = split_of(root, tmp_path / "joined", numbered_within="all", folds=2)
    assert joined["patient"].nunique() == len(set(ids))


@pytest.mark.parametrize("form", ["{}", "MRN7{:03}"])
def test_a_few_patients_may_visit_two_sites(form, tmp_path):
    ids = [form.format(n) for n in (*range(1, 15), 1, 2, *range(15, 27))]
    split = split_of(write_cohort(tmp_path / "in", rows(ids)), tmp_path / "run")
    assert split["patient"].nunique() == 26


@pytest.mark.parametrize(("folders", "are_sites"), [("ab", True), (["first", "later"], False)])
def test_folders_are_sites_if_their_labels_disagree(folders, are_sites, tmp_path):
    table = pd.DataFrame(rows([*range(12), *range(12)])).drop(columns="Hospital")
    if not are_sites:
        table["label"] = CLASSES * 12
    for n in table.index:
        write_images(tmp_path / "in" / folders[n // 12], n, [f"{n}.png"])
    table["path"] = [f"{folders[n // 12]}/{n}.png" for n in table.index]
    table.to_csv(tmp_path / "in/labels.csv", index=False)
    if are_sites:
        with pytest.raises(CovnetError, match="numbered_within='folder'"):
            split_of(tmp_path / "in", tmp_path / "refused")
    split = split_of(
        tmp_path / "in", tmp_path / "run", numbered_within="folder" * are_sites or None
    )
    assert split["patient"].nunique() == (24 if are_sites else 12)


def test_anonymisers_may_number_each_site_too(tmp_path):
    table = pd.DataFrame(rows(list(range(20)))).drop(columns="patient")
    for n in table.index:
        write_dicom(tmp_path / f"in/{n}", phantom_hu(n, slices=2), PatientID=f"Anon{n % 10 + 1}")
    table.assign(path=table.index).to_csv(tmp_path / "in/labels.csv", index=False)
    with pytest.raises(CovnetError, match="ambiguous"):
        split_of(tmp_path / "in", tmp_path / "refused")
    split = split_of(tmp_path / "in", tmp_path / "run", numbered_within="hospital")
    assert split["patient"].nunique() == 20


def write_nrrd(path, hu):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = {"space": "left-posterior-superior", "space directions": np.diag([5, 5, 8])}
    nrrd.write(str(path), hu.T, header)


@pytest.mark.parametrize("levels", ["site/patient", "site/number"])
def test_a_volume_of_any_format_stands_for_its_patients_folder(levels, tmp_path):
    for n in range(12):
        folder = tmp_path / "in" / CLASSES[n % 2] / "AB"[n // 6]
        write, suffix = ((write_nifti, "nii.gz"), (write_nrrd, "nrrd"))[n // 2 % 2]
        write(folder / f"Doe{n}.{suffix}", phantom_hu(n, slices=2))
    split = split_of(tmp_path / "in", tmp_path / "run", patient_folders=levels)
    assert {name.split("/")[-1] for name in split["patient"]} == {f"Doe{n}" for n in range(12)}
