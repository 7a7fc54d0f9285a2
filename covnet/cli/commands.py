"""Each command: call its workflow, and print the outcome."""

import inspect
import json
import logging
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

import covnet
from covnet.errors import CovnetError, listing
from covnet.process import ranks
from covnet.storage.cache import Cache
from covnet.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_SHOWN_SCANS = 20


def printer() -> logging.Handler:
    """Return the handler that prints covnet's messages on the first rank."""
    handler = logging.StreamHandler(sys.stdout)
    handler.addFilter(lambda _: ranks.rank() == 0)
    return handler


def _options_for(function: Callable[..., object], args: Namespace) -> dict[str, Any]:
    """Return the command's options that a function takes by the same keyword."""
    parameters = inspect.signature(function).parameters.values()
    return {
        p.name: vars(args)[p.name]
        for p in parameters
        if p.kind is p.KEYWORD_ONLY and p.name in args
    }


def train(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet train`."""
    return _fit(covnet.train, args, overrides)


def crossval(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet crossval`."""
    return _fit(covnet.crossval, args, overrides)


def ablate(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet ablate`."""
    changes_plan = (args.variants, args.seeds, args.index) != (None, 1, None) or "metric" in args
    if args.resume and changes_plan:
        raise CovnetError(
            "--resume keeps an ablation's plan. For other --variants, --seeds, --metric or "
            "--index, give the first command again, with the same --run_dir."
        )
    return _fit(partial(covnet.ablate, **_options_for(covnet.ablate, args)), args, overrides)


def _fit(workflow: Callable[..., Path], args: Namespace, overrides: list[str]) -> int:
    from covnet.config.settings import Settings

    if args.help:
        Settings(args.config, overrides).parser.print_help()
        return 0
    if args.print_config:
        print(yaml.safe_dump(Settings(args.config, overrides).config, sort_keys=False), end="")
        return 0
    if args.resume is None:
        run = RunFolder(workflow(*args.config, overrides=overrides))
    elif args.config:
        raise CovnetError("A resumed run keeps its own settings. Omit --config.")
    else:
        run = RunFolder(covnet.resume(args.resume, overrides))
    return _print_run(run)


def _print_run(run: RunFolder) -> int:
    from covnet.evaluation.results import read_appendix
    from covnet.evaluation.summary import summary

    if (results := run.results).metrics.exists():
        log.info("\n%s", summary(json.loads(results.metrics.read_text(encoding="utf-8"))))
        findings = read_appendix(results.path).findings
        if flagged := [finding["check"].lower() for finding in findings if finding["flagged"]]:
            log.info("%-16s%s", "Audit flags:", "; ".join(flagged))
        log.info("%-16s%s", "Report:", results.path / "report.html")
    log.info("%-16s%s", "Run:", run.path)
    return 0


def evaluate(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet evaluate`."""
    from covnet.evaluation.summary import summary

    metrics = covnet.evaluate(args.run, *args.config, overrides=overrides, out=args.out)
    log.info("\n%s", summary(metrics))
    if args.out:
        log.info("%-16s%s", "Report:", Path(args.out, "report.html"))
    return 0


def adapt(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet adapt`."""
    options = _options_for(covnet.adapt, args)
    return _print_run(
        RunFolder(covnet.adapt(args.run, *args.config, overrides=overrides, **options))
    )


def compare(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet compare`."""
    from covnet.evaluation.summary import comparison_summary

    options = {"metrics": args.metric} if args.metric else {}
    table = covnet.compare(
        *args.runs, level=args.level, margin=args.margin, out=args.out, **options
    )
    log.info("%s", comparison_summary(table, args.margin))
    return 0


def audit(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet audit`."""
    out = Path(args.out or RunFolder.new(Path("runs", "audit")).path)
    for finding in covnet.audit(*args.config, overrides=overrides, out=out).findings:
        mark = "!" if finding["flagged"] else " "
        log.info("%s %s: %s", mark, finding["check"], finding["text"])
    log.info("\n! marks what could bias the results. Report: %s", out / "report.html")
    return 0


def predict(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet predict`."""
    from covnet.commands.predict import scans_path

    result = covnet.predict(args.run, *args.inputs, **_options_for(covnet.predict, args))
    positive = ""
    if result.positive:
        positive = f"The positive class is {result.positive}, above p = {result.threshold:.3f}. "
    note = f"{positive}Slices: {args.out}. Scans: {scans_path(Path(args.out))}."
    note += f" Saliency: {args.saliency}." if args.saliency else ""
    images = result.slices.drop_duplicates("scan", keep=False)["scan"]
    if not args.folder_scans and images.map(lambda name: Path(name).parent).duplicated().any():
        note += "\nEach image is a scan of its own. --folder_scans joins the images of a folder."
    shown = result.scans if result.scans["caution"].any() else result.scans.drop(columns="caution")
    return _print_scans(shown, f"{note}\n{result.track_record}", result.failures)


def segment(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet segment`."""
    result = covnet.segment(args.run, *args.inputs, **_options_for(covnet.segment, args))
    note = f"The grade is not validated. Masks, overlays and scans.csv: {args.out}"
    shown = result.scans.loc[:, :"caution"].drop(columns="name")
    return _print_scans(shown.dropna(axis=1, how="all"), note, result.failures)


def features(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet features`."""
    run, inputs = (None, args.inputs) if args.config else (args.inputs[0], args.inputs[1:])
    if not inputs:
        raise CovnetError("Name the scans after the run, as in `covnet features RUN scans/`.")
    options = _options_for(covnet.features, args)
    result = covnet.features(run, *inputs, configs=args.config, overrides=overrides, **options)
    if len(result.slices):
        rows, columns = result.slices.shape
        log.info("%s has %d features of %d slices.", args.out, columns - 2, rows)
    return _print_scans(pd.DataFrame(), "", result.failures)


def radiomics(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet radiomics`."""
    result = covnet.radiomics(*args.inputs, **_options_for(covnet.radiomics, args))
    shown = ["path", "mask_source", "voxels", "volume_ml", "stat_mean"]
    shown += ["caution"] if result.scans["caution"].any() else []
    return _print_scans(result.scans[shown], f"All features: {args.out}", result.failures)


def export(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet export`."""
    folder = covnet.export(args.run, args.out, skip_onnx=args.skip_onnx)
    names = ", ".join(sorted(path.name for path in folder.iterdir()))
    log.info("Wrote %s to %s. Read the model card before you send them.", names, folder)
    return 0


def _print_scans(scans: pd.DataFrame, note: str, failures: list[str]) -> int:
    if len(scans):
        table = scans.to_string(index=False, max_rows=_SHOWN_SCANS, float_format="{:.3f}".format)
        log.info("%s\n%s", table, note)
    if failures:
        raise CovnetError(f"{len(failures)} input(s) got no answer:{listing(failures)}")
    return 0


def cache(args: Namespace, overrides: list[str]) -> int:
    """Run `covnet cache`."""
    store = Cache()
    if args.action == "clear":
        store.clear()
    log.info("%s (capped at %g GB)", store.root, store.cap / 1e9)
    for kind, (entries, size) in store.usage().items():
        log.info("%-10s%10d entries%12.1f MB", kind, entries, size / 1e6)
    return 0
