"""Write label tables of the slices that a recipe may be chosen on, to `runs/development/`.

They hold COVID-CT's training and validation parts, and SARS-CoV-2's patients outside the test parts
of folds 3 and 4.
"""

from pathlib import Path

from covnet.storage.tables import write_csv
from covnet.workflows.settings import Settings

HELD_OUT = {"covid_ct": [None], "sars_cov_2": [3, 4]}


def main() -> None:
    """Write the tables that are missing."""
    for name, folds in HELD_OUT.items():
        if (path := Path("runs", "development", f"{name}.csv")).exists():
            continue
        data = Settings([f"data/{name}.yaml"]).datamodule
        data.find()
        data.read()
        table = data.manifest[["path", "label", "patient"]]
        for data.fold in folds:
            table = table[data.draw_parts()[table.index] != "test"]
        write_csv(path, table)


if __name__ == "__main__":
    main()
