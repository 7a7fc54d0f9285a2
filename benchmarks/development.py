"""Set aside a third of each source's patients, and write the others to `runs/development/`.

Recipes are chosen on those tables alone. `NAME.csv` has one source, and `three_sources.yaml`
joins them. `pneumonia.yaml` has CC-CCII without its normal patients. COVID-CT's official test
set is among the patients that are set aside.
"""

from pathlib import Path

import pandas as pd

from covnet.config.merging import write_config
from covnet.config.settings import Settings
from covnet.storage.tables import write_csv

FOLDER = Path("runs", "development")
SOURCES = ("sars_cov_2", "covid_ct", "cc_ccii")
LABELS = {"covid": "covid", "normal": "non-covid", "pneumonia": None}


def slices_of(name: str) -> pd.DataFrame:
    """Return a source's slices, with whether each is `set_aside` and where its `file` lies."""
    data = Settings([f"data/{name}.yaml"]).data
    table = data.read(data.needs(data.classes)).table
    patients = table.drop_duplicates("patient").sample(frac=1, random_state=0)
    patients = patients.sort_values("part", key=lambda parts: parts != "test", kind="stable")
    by_label = patients.groupby("label")["patient"]
    chosen = (by_label.cumcount() < by_label.transform("size") / 3) | (patients["part"] == "test")
    files = [str((data.location / path).absolute()) for path in table["path"]]
    return table.assign(set_aside=table["patient"].isin(patients["patient"][chosen]), file=files)


def is_set_aside(paths: pd.Series) -> pd.Series:
    """Say which of some files are set aside, by their name and that of their folder."""

    def ending(path: str) -> tuple[str, ...]:
        return Path(path).parts[-2:]

    files = pd.concat(map(pd.read_csv, FOLDER.glob("*_set_aside.csv")))["file"]
    return paths.map(ending).isin(files.map(ending))


def main() -> None:
    """Write the tables, unless they are there."""
    if (FOLDER / "three_sources.yaml").exists():
        return
    sets = {}
    for name in SOURCES:
        table, path = slices_of(name), FOLDER.absolute() / f"{name}.csv"
        write_csv(path, table[~table["set_aside"]][["path", "label", "patient"]])
        write_csv(FOLDER / f"{name}_set_aside.csv", table[table["set_aside"]][["file"]])
        root = str(Settings([f"data/{name}.yaml"]).data.location.absolute())
        sets[name] = {"name": "folder", "root": root, "table": str(path), "patient_folders": False}
    diseased = {"labels": {"covid": "covid", "pneumonia": "pneumonia", "normal": None}}
    pneumonia = {"name": "merged", "sets": {"cc_ccii": sets["cc_ccii"] | diseased}}
    write_config(FOLDER / "pneumonia.yaml", {"data": pneumonia})
    table = slices_of("emphysema")
    write_csv(FOLDER / "emphysema_set_aside.csv", table[table["set_aside"]][["file"]])
    sets["cc_ccii"]["labels"] = LABELS
    write_config(FOLDER / "three_sources.yaml", {"data": {"name": "merged", "sets": sets}})


if __name__ == "__main__":
    main()
