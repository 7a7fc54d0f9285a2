import io
import json
import shutil
import socket
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pandas as pd
import pytest
from kagglesdk import kaggle_env

from covnet import CovnetError
from covnet.data.sets import CCCCII, Emphysema, covid_ct, emphysema
from covnet.data.sets.covid_ct import CovidCT
from covnet.data.sets.mosmed import MosMed
from covnet.data.sets.sars_cov_2 import SarsCov2
from tests.runs import phantom_hu, write_images
from tests.scans import write_nifti


def zipped(folder, names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in (path for name in names for path in (folder / name).iterdir()):
            archive.write(path, path.relative_to(folder))
    return buffer.getvalue()


def published_files(folder):
    """What Kaggle and the COVID-CT repository serve, by the end of the address."""
    write_images(folder / "COVID", 0, ["Covid (1).png", "Covid (2).png"])
    write_images(folder / "non-COVID", 1, ["Non-Covid (1).png"])
    files = {
        "GetDataset": json.dumps({"currentVersionNumber": 1}).encode(),
        "DownloadDataset": zipped(folder, ["COVID", "non-COVID"]),
    }
    kinds = [
        f"Emphysema-2f15/Dataset/{n}"
        for n in ("NORMAL", "PANLOBLER ", "PARASEPTAL", "SENTROASinER ")
    ]
    for seed, name in enumerate(kinds):
        write_images(folder / name, seed, ["1.jpg"])
    files["emphysema.zip"] = zipped(folder, kinds)
    parts = ["train", "val", "test"]
    for seed, group in enumerate(["COVID", "NonCOVID"]):
        write_images(folder / f"CT_{group}", seed, [f"{group}%{part}.png" for part in parts])
        files[f"CT_{group}.zip"] = zipped(folder, [f"CT_{group}"])
        files |= {f"{part}CT_{group}.txt": f"{group}%{part}.png\n".encode() for part in parts}
    rows = [f"{number},NonCOVID%{part}.png,n{part}" for number, part in enumerate(parts)]
    files["NonCOVID-CT-MetaInfo.csv"] = "\n".join([",image name,patient id", *rows]).encode()
    workbook = {"File name": [f"COVID%{p}" for p in parts], "Patient ID": [f"{p} " for p in parts]}
    pd.DataFrame(workbook).to_excel(folder / "meta.xlsx", index=False)
    return files | {"COVID-CT-MetaInfo.xlsx": (folder / "meta.xlsx").read_bytes()}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A loopback server in place of both dataset hosts."""
    state = SimpleNamespace(files=published_files(tmp_path / "host"), cut=False, requests=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            state.requests += 1
            body = state.files[self.path.rpartition("/")[2]]
            self.send_response(200)
            self.send_header(
                "Content-Type", "application/" + ("json" if body[:1] == b"{" else "zip")
            )
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if state.cut and body[:2] == b"PK" else body)

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    def loopback_only(name, *args, resolve=socket.getaddrinfo, **options):
        assert name == "127.0.0.1"
        return resolve(name, *args, **options)

    state.server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=state.server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{state.server.server_port}"
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(covid_ct, "URL", address + "/")
    monkeypatch.setattr(emphysema, "URL", address + "/emphysema.zip")
    monkeypatch.setitem(kaggle_env._env_to_endpoint, kaggle_env.KaggleEnv.PROD, address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("COVNET_DATA", str(tmp_path / "data"))
    yield state
    state.server.shutdown()
    state.server.server_close()


@pytest.mark.parametrize(("kind", "size"), [(SarsCov2, 3), (CovidCT, 6), (Emphysema, 4)])
def test_an_interrupted_download_never_passes_for_a_whole_one(host, tmp_path, kind, size):
    host.cut = True
    with pytest.raises(CovnetError, match="downloading it failed"):
        kind().listing()
    assert not list((tmp_path / "data").iterdir())
    host.cut = False
    kind().listing()
    requests = host.requests
    assert (len(kind().found.items), host.requests) == (size, requests)


@pytest.mark.parametrize(("kind", "hint"), [(SarsCov2, "non-COVID"), (CovidCT, "Data-split")])
def test_offline_the_message_says_what_to_put_where(host, tmp_path, kind, hint):
    host.server.shutdown()
    host.server.server_close()
    with pytest.raises(CovnetError, match=hint) as caught:
        kind().listing()
    assert str(tmp_path / "data" / kind.folder) in str(caught.value)


def test_emphysemas_classes_have_english_names(host):
    assert Emphysema().classes == ["centrilobular", "normal", "panlobular", "paraseptal"]


def test_covid_ct_keeps_its_split_and_notices_a_missing_file(host):
    data = CovidCT()
    assert {(i.patient, i.part) for i in data.found.items if i.label == "covid"} == {
        (part, part) for part in ("train", "val", "test")
    }
    data.found.items[0].source.path.unlink()
    with pytest.raises(CovnetError, match="listed in Data-split/COVID, but missing"):
        CovidCT().setup("fit")


LISTS = {
    "byte-order mark": "\ufeff{}\r\n",
    "semicolons": "{};;\n;;\n",
    "tabs": "{}\t\n",
    "stray spaces": "  {} \xa0\n",
    "empty rows": "\n\n{}\n\n",
    "title": "Training set\nfile\n{}\n",
    "backslashes": '"C:\\scans\\CT_COVID\\{}"\n',
    "letter case": "covid%TRAIN.PNG",
}


@pytest.mark.parametrize("form", LISTS)
def test_a_split_list_reads_like_the_clean_one(host, form):
    clean = CovidCT().listing()
    path = CovidCT().location / "Data-split/COVID/trainCT_COVID.txt"
    path.write_bytes(LISTS[form].format("COVID%train.png").encode())
    assert CovidCT().listing() == clean
    assert clean.faults == []


@pytest.mark.parametrize(
    ("row", "message"),
    [("COVID%train.png", "row 2: covid%train.png is in the train list too"), ("etc", "row 2")],
)
def test_an_ambiguous_split_list_names_the_row(host, row, message):
    CovidCT().listing()
    path = CovidCT().location / "Data-split/COVID/testCT_COVID.txt"
    path.write_text(f"COVID%test.png\n{row}")
    with pytest.raises(CovnetError, match=message):
        CovidCT().listing()


def test_real_covid_ct_has_the_official_parts(real_data):
    data = CovidCT(root=str(real_data / "covid-ct"))
    assert data.cohort.patients == "given"
    assert data.cohort.table["part"].value_counts().to_dict() == {
        "train": 425,
        "test": 203,
        "val": 118,
    }


def test_mosmed_in_its_layout(tmp_path):
    files = [f"/studies/CT-{grade}/study_{grade:04}.nii.gz" for grade in range(5)]
    registry = {
        "study_id": range(5),
        "category": [f"CT-{g}" for g in range(5)],
        "study_file": files,
    }
    pd.DataFrame(registry).to_excel(tmp_path / "dataset_registry.xlsx", index=False)
    with pytest.raises(CovnetError, match=r"mosmed\.ai"):
        MosMed(root=str(tmp_path)).listing()
    for seed, file in enumerate(files):
        write_nifti(tmp_path / file[1:], phantom_hu(seed))
    for binary, classes in (
        (False, ["CT-0", "CT-1", "CT-2", "CT-3-4"]),
        (True, ["non-covid", "covid"]),
    ):
        data = MosMed(root=str(tmp_path), binary=binary)
        assert data.classes == classes


def test_mosmed_on_the_real_registry(real_data, tmp_path):
    shutil.copy(real_data / "mosmed/dataset_registry.xlsx", tmp_path)
    for number, file in enumerate(pd.read_excel(tmp_path / "dataset_registry.xlsx")["study_file"]):
        write_nifti(tmp_path / file[1:], phantom_hu(number, slices=1, size=64))
    studies = (
        MosMed(root=str(tmp_path), open_lungs="all")
        .cohort.table.groupby("label")["patient"]
        .nunique()
    )
    assert studies.to_dict() == {"CT-0": 254, "CT-1": 684, "CT-2": 125, "CT-3-4": 47}


def test_a_dataset_that_a_notebook_has_mounted_is_taken_from_there(tmp_path, monkeypatch):
    published_files(tmp_path / "mounted")
    monkeypatch.setattr("kagglehub.dataset_download", lambda *_, **__: str(tmp_path / "mounted"))
    monkeypatch.setenv("COVNET_DATA", str(tmp_path / "data"))
    assert len(SarsCov2().found.items) == 3


def test_cc_ccii_reads_under_its_authors_folder_names(tmp_path):
    for seed, name in enumerate(["NCP", "CP", "Normal"]):
        write_images(tmp_path / name / "1" / "3140", seed, ["0000.png"])
    assert {(item.label, item.patient) for item in CCCCII(root=str(tmp_path)).found.items} == {
        ("covid", "NCP_1"),
        ("pneumonia", "CP_1"),
        ("normal", "Normal_1"),
    }
