"""Measure what texture adds to a network.

Runs are kept in `runs/results/`, so a second call continues the first.
"""

import argparse
import re

import covnet
from benchmarks import development
from benchmarks.hospitals import mean_of, scored
from benchmarks.measure import markdown_table
from benchmarks.pictures import draw_gains
from benchmarks.results import run
from benchmarks.stored import keep

SETS = {
    "Emphysema": "crossval {} --config data/emphysema.yaml",
    "SARS-CoV-2": "crossval {}",
    "COVID-CT": "train {} --config data/covid_ct.yaml",
}
TEXTURE, ONE_HOSPITAL = "--config texture.yaml", "--config one_hospital.yaml"
RECIPES = {
    "`one_hospital.yaml`": ONE_HOSPITAL,
    "`texture.yaml`": TEXTURE,
    "`texture.yaml`, lungs blanked": f"{TEXTURE} --model.blank_lungs=true",
}
RESNET = (
    f"{TEXTURE} --model.backbone.name=resnet18 --model.backbone.frozen=true "
    "--model.backbone.size=224"
)
IN_LUNGS = (
    "--model.backbone.region=lung_box --model.backbone.mask=unet --model.backbone.pooling=lungs"
)
END_TO_END = (
    "train --config vgg16_hu.yaml --config data/emphysema.yaml --model.backbone.name=resnet18 "
    "--model.branches.hu=null --model.branches.texture={} --model.optimizer.pretrained_lr=1e-4 "
    "--trainer.max_epochs=6"
)
# Each row's command with texture.
GAINS = {
    "Emphysema: frozen ResNet18 on the whole slice": SETS["Emphysema"].format(RESNET),
    "Emphysema: frozen ResNet18 in the lungs": SETS["Emphysema"].format(f"{RESNET} {IN_LUNGS}"),
    "Emphysema: ResNet18 end to end, six epochs, one fold": END_TO_END,
    **{f"{name}: DINOv2 in the lungs": own.format(ONE_HOSPITAL) for name, own in SETS.items()},
}


def recipes(only: str) -> str:
    """Return each recipe's results on all patients, and on those who were set aside."""
    rows = []
    for name, command in SETS.items():
        for title, settings in RECIPES.items():
            if re.search(only, own := command.format(settings)):
                cells = (
                    scored(own, metric, set_aside=aside)["all"]
                    for aside in (False, True)
                    for metric in ("accuracy", "auc")
                )
                rows.append([name, title, *(mean_of([cell]) for cell in cells)])
    header = ["accuracy", "AUC", "accuracy, set aside", "AUC, set aside"]
    return markdown_table(["data", "recipe", *header], rows)


def gains(only: str) -> str:
    """Return each network's accuracy without and with texture, and the paired difference."""
    rows = []
    for title, command in GAINS.items():
        if re.search(only, command):
            pair = run(f"{command} --model.branches.texture=null"), run(command)
            (row,) = covnet.compare(*pair, level="slice", metrics=["accuracy"]).to_dict("records")
            values = (f"{row[name]:.3f}" for name in ("baseline_value", "value"))
            gain = f"{row['difference']:+.3f} ({row['low']:+.2f} to {row['high']:+.2f})"
            rows.append([title, *values, gain, row["verdict"]])
    return markdown_table(["accuracy by slice", "alone", "with texture", "gain", "verdict"], rows)


def main() -> None:
    """Measure and store the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the commands that match this pattern")
    only = parser.parse_args().only
    development.main()
    keep("fusion_recipes", recipes(only))
    keep("fusion_gains", gains(only))
    draw_gains()


if __name__ == "__main__":
    main()
