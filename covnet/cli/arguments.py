"""The commands and their own arguments. Settings are left to `covnet.config`."""

import argparse
from importlib.metadata import version
from typing import Any

_COMMON_SETTINGS = """\
common settings:
  --data.root=FOLDER           your own scans, with --config data/folder.yaml
  --data.labels=TABLE          a spreadsheet with their labels, in place of class folders
  --data.positive=CLASS        the positive class, if the class names do not show it
  --data.protocol=published    split by slice, as the papers do, and not by patient
  --data.group=COLUMN          test on each value in turn, such as each hospital
  --data.fold=K                which fold to test on
  --model.backbone.name=NAME   any timm model, small_cnn or norm_vgg16
  --trainer.max_epochs=N
  --trainer.devices=N          the number of GPUs
  --seed_everything=N
  --run_dir=FOLDER             by default a new folder under runs/<recipe>/

example:
  covnet %(command)s --config flagship.yaml --config data/folder.yaml --data.root=my_scans

`covnet recipes` lists the recipes and overlays.
"""


class _Help(argparse.Action):
    """Prints the short help at once, and leaves `--help=all` to the command."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, values: Any, *_: Any
    ) -> None:
        if values is None:
            parser.print_help()
            parser.exit()
        args.help = True


def _add_radiomics_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--region",
        choices=["lungs", "lesions"],
        default="lungs",
        help="the mask beside the scan, or else the built-in segmenter's; default: lungs",
    )
    parser.add_argument("--label", type=int, metavar="N", help="take one value of the scan's mask")
    parser.add_argument(
        "--range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="leave out voxels beyond these HU, and start the bins at LOW",
    )
    parser.add_argument("--bin_width", type=float, default=25.0, metavar="HU", help="default: 25")
    parser.add_argument(
        "--spacing", type=float, metavar="MM", help="resample each slice to this pixel size first"
    )
    parser.add_argument("--out", metavar="CSV", default="radiomics.csv", help="a new file")


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    parser = argparse.ArgumentParser(
        prog="covnet", description="Classify chest CT. Research software, not a medical device."
    )
    parser.add_argument("--version", action="version", version=f"covnet {version('covnet')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, **options: Any) -> argparse.ArgumentParser:
        sub: argparse.ArgumentParser = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **options,
        )
        sub.add_argument(
            "--import",
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module that registers parts of your own; it may lie in the current folder",
        )
        return sub

    def add_configs(sub: argparse.ArgumentParser, text: str) -> None:
        sub.add_argument("-c", "--config", action="append", default=[], metavar="YAML", help=text)

    for name, summary in (
        ("train", "train a model, test it and write a report"),
        ("crossval", "train one run for each fold, and pool their test results"),
        ("ablate", "cross-validate variants of a model, and write a table of their differences"),
    ):
        sub = command(name, summary, add_help=False, epilog=_COMMON_SETTINGS % {"command": name})
        add_configs(
            sub, "a recipe or overlay, by name or path; a later file overrides an earlier one"
        )
        sub.add_argument("--resume", metavar="RUN", help="continue from where it stopped")
        sub.add_argument("--print_config", action="store_true", help="print every setting's value")
        sub.add_argument(
            "-h",
            "--help",
            action=_Help,
            nargs="?",
            choices=["all"],
            help="show this help; --help=all lists every setting",
        )
    sub.add_argument(
        "--variants", metavar="YAML", help="settings by name; by default, branches are left out"
    )
    sub.add_argument(
        "--seeds", type=int, default=1, metavar="N", help="repeats, with new folds and new weights"
    )
    sub.add_argument(
        "--metric",
        default=argparse.SUPPRESS,
        help="the primary metric, which gets the verdicts: auc (the default), accuracy, "
        "balanced_accuracy, sensitivity or specificity",
    )
    sub.add_argument(
        "--index", type=int, metavar="K", help="run one variant of one repeat, in an array job"
    )

    sub = command("evaluate", "score a run on its test set, or on other data")
    sub.add_argument("run", metavar="RUN", help="a run, a cross-validation or an ablation")
    add_configs(sub, "other data, such as data/covid_ct.yaml; --data.KEY=VALUE works too")
    sub.add_argument("--out", metavar="DIR", help="a new folder for the tables and the report")

    sub = command("adapt", "adapt a classifier to a hospital, with a few labelled patients")
    sub.epilog = (
        "example:\n  covnet adapt RUN --config data/folder.yaml --data.root=local_scans "
        "--out runs/local"
    )
    sub.add_argument("run", metavar="RUN", help="a run, a cross-validation or a checkpoint")
    add_configs(sub, "the local data, such as data/folder.yaml; --data.KEY=VALUE works too")
    sub.add_argument(
        "--out", metavar="DIR", help="a new folder for the model; by default under runs/adapted/"
    )
    for name in ("sensitivity", "specificity"):
        sub.add_argument(
            f"--{name}", type=float, metavar="SHARE", help=f"set the threshold for this {name}"
        )

    sub = command("compare", "compare runs with the first one, on the same patients")
    sub.epilog = "Runs that differ only in their seed are pooled."
    sub.add_argument("runs", metavar="RUN", nargs="+", help="runs with the same test set")
    sub.add_argument(
        "--metric",
        action="append",
        help="auc, accuracy, balanced_accuracy, sensitivity or specificity. The first one given "
        "is primary and gets the verdict; default: auc, then accuracy",
    )
    sub.add_argument(
        "--level", choices=["patient", "scan", "slice"], default="patient", help="default: patient"
    )
    sub.add_argument(
        "--margin", type=float, default=0.02, help="the largest difference that counts as equal"
    )
    sub.add_argument("--out", metavar="CSV", help="a new file for the table")

    sub = command("audit", "look for copies, shared patients and shortcuts in a dataset")
    sub.epilog = (
        "example:\n  covnet audit --config data/folder.yaml --data.root=my_scans --out audit"
    )
    add_configs(sub, "the data, such as data/folder.yaml; --data.KEY=VALUE works too")
    sub.add_argument("--out", metavar="DIR", help="a new folder; by default under runs/audit/")

    predict = command("predict", "classify images, volumes and DICOM series")
    segment = command("segment", "mark lungs and lesions, and grade each scan")
    features = command(
        "features", "write a table of what a model's branches extract from each slice"
    )
    features.usage = "covnet features (RUN | --config RECIPE) INPUT... [--out CSV]"
    add_configs(features, "a recipe, in place of RUN; --model.KEY=VALUE works too")
    features.add_argument("--out", metavar="CSV", default="features.csv", help="a new file")
    radiomics = command("radiomics", "write a table of each scan's IBSI features, in HU")
    radiomics.epilog = (
        "example:\n  covnet radiomics my_scans --region lesions --range -500 400 --out lesions.csv"
    )
    _add_radiomics_options(radiomics)
    for sub in (predict, segment):
        run_help = "builtin, or a U-Net's run" if sub is segment else "a run or a checkpoint"
        sub.add_argument("run", metavar="RUN", help=run_help)
    for sub in (predict, segment, features, radiomics):
        sub.add_argument("inputs", metavar="INPUT", nargs="+", help="files, folders or a table")
        sub.add_argument(
            "--orientation", metavar="LPS", help="the direction of each axis, if a header lacks it"
        )
        sub.add_argument(
            "--accelerator",
            choices=["auto", "cpu", "gpu"],
            default="auto",
            help="auto takes a GPU if there is one",
        )
        sub.add_argument(
            "--precision",
            choices=["32-true", "bf16-mixed", "16-mixed"],
            help="32-true is full precision",
        )
    predict.add_argument(
        "--out",
        metavar="CSV",
        default="predictions.csv",
        help="the table of slices; NAME_scans.csv goes beside it",
    )
    predict.add_argument(
        "--folder_scans", action="store_true", help="take a folder's images as one scan"
    )
    predict.add_argument(
        "--all_slices", action="store_true", help="also score slices that do not count for a scan"
    )
    predict.add_argument("--saliency", metavar="DIR", help="a new folder for saliency maps")
    segment.add_argument("--out", metavar="DIR", required=True, help="a new folder for the masks")

    sub = command("export", "write a model for others to use, with nothing about any patient")
    sub.add_argument("run", metavar="RUN", help="a run, a cross-validation or a checkpoint")
    sub.add_argument(
        "--out", metavar="DIR", required=True, help="a new folder for the model and its card"
    )
    sub.add_argument("--skip_onnx", action="store_true", help="leave out model.onnx")

    command("recipes", "list the recipes and overlays")
    sub = command("cache", "list or clear the cache of slices and features")
    sub.add_argument("action", choices=["list", "clear"], nargs="?", default="list")
    return parser
