"""Weights & Biases, without prompts and without anything that could identify a patient."""

import base64
import io
import json
import logging
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from PIL import Image
from pytorch_lightning.loggers import Logger

from covnet.evaluation.ablation import Ablation
from covnet.evaluation.metrics import confusions
from covnet.evaluation.report.curves import charts
from covnet.evaluation.results import Results
from covnet.evaluation.summary import headline, levels
from covnet.process import ranks
from covnet.storage.atomic import write_text
from covnet.storage.cache import digest
from covnet.storage.checkpoint import read_checkpoint
from covnet.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from wandb import Run

log = logging.getLogger(__name__)

# Text is sent only under these keys, so a new setting that holds a path is private by default.
_PUBLIC_TEXT = {
    *("task", "kind", "name", "encoder", "pooling", "region", "mask", "scaling", "schedule"),
    *("protocol", "fit", "open_lungs", "accelerator", "strategy", "devices", "precision"),
    *("monitor", "fusion"),
}
# These hold names of the user's as keys, or ids as numbers.
_PRIVATE_KEYS = ("sets", "positive", "order", "rename", "columns", "init_args", "balance")
_STEP = "trainer/global_step"
_CURVE_POINTS = 100
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "x_disable_meta": True,  # This hides the command line, the user and the folder.
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "disable_job_creation": True,
    "host": "covnet",
    "x_stats_typed": False,  # Typed system metrics carry the machine's own name.
    # Online, the script's absolute path would be sent.
    **dict.fromkeys(("program", "program_relpath", "program_abspath"), "covnet"),
}


@dataclass(frozen=True)
class Tracking:
    """Where curves, metrics and settings are logged.

    Args:
        mode: `auto` follows `WANDB_MODE`; without it, online if you are logged in, else offline.
        project: The W&B project. By default `WANDB_PROJECT`, or else covnet.
        entity: The W&B team or user.
        pictures: Also upload the report's most confident errors, which show patients' slices.
        name: The run's name. By default `WANDB_NAME`, or else the recipe or the branches.
    """

    mode: Literal["auto", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    pictures: bool = False
    name: str | None = None


def public(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings without paths, class names or any other free text.

    >>> public({"data": {"name": "folder", "root": "/home/ann", "fold": 2}})
    {'data': {'name': 'folder', 'fold': 2}}
    """

    def numeric(value: object) -> bool:
        if isinstance(value, list | tuple):
            return all(map(numeric, value))
        return value is None or isinstance(value, int | float)

    return {
        key: public(value) if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if key not in _PRIVATE_KEYS
        and (isinstance(value, Mapping) or numeric(value) or key in _PUBLIC_TEXT)
    }


def _place(name: str, folder: RunFolder) -> dict[str, str]:
    """Return a run's name, its job type, and the group of all runs of one command."""
    kind = "ablation" if folder.plan.exists() else "crossval" if folder.is_crossval else "train"
    kind = "fold" if folder.is_fold else "stage" if folder.is_stage else kind
    inner, steps = folder, list[str]()
    while inner.is_fold or inner.is_stage:
        steps.insert(0, inner.path.name)
        inner = inner.parent
    group = f"{name.partition(', ')[0]}-{digest(str(folder.whole.path.resolve()))[:6]}"
    group = os.environ.get("WANDB_RUN_GROUP") or group
    return {"name": ", ".join([name, *steps]), "group": group, "job_type": kind}


def _run_id(folder: RunFolder) -> str:
    """Return the id that the run first logged under, so that a resume continues that W&B run."""
    file = folder.path / "wandb" / "run-id"
    if not file.exists():
        is_trial = "WANDB_SWEEP_ID" in os.environ and folder.whole is folder
        write_text(file, (is_trial and os.environ.get("WANDB_RUN_ID")) or secrets.token_hex(4))
    return file.read_text(encoding="utf-8")


@contextmanager
def _outside_sweep() -> Iterator[None]:
    """Open runs that are no trials. In a sweep, W&B gives each run of a process the trial's id."""
    import wandb

    settings = wandb.setup().settings
    sweep, settings.sweep_id = settings.sweep_id, None
    try:
        yield
    finally:
        settings.sweep_id = sweep


class RunLogger(Logger):
    """Logs to a W&B run, and keeps a copy from which a resumed offline run is made whole."""

    name = "wandb"

    def __init__(self, run: "Run", journal: Path) -> None:
        super().__init__()
        self.experiment, self.journal = run, journal
        run.define_metric(_STEP, summary="none")
        run.define_metric("*", step_metric=_STEP, summary="none")
        run.define_metric("val/best_loss", step_metric=_STEP)  # A sweep ranks by it.

    @property
    def version(self) -> str:
        """The W&B run's id."""
        return self.experiment.id

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Send nothing: the run was opened with the settings that are public."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log one point of each curve."""
        record = {**metrics, _STEP: step}
        self.experiment.log(record)
        with self.journal.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def replay(self, steps: int, *, send: bool) -> None:
        """Forget what came after the checkpoint, and send the rest again if asked."""
        lines = self.journal.read_text(encoding="utf-8").splitlines(keepends=True)
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)[_STEP] < steps]
        write_text(self.journal, "".join(kept))
        for line in kept if send else ():
            self.experiment.log(json.loads(line))


@contextmanager
def tracked(
    tracking: Tracking, folder: RunFolder, settings: Mapping[str, Any]
) -> Iterator[RunLogger | None]:
    """Open the W&B run of a folder on the first rank. Elsewhere, or if disabled, yield None."""
    mode = os.environ.get("WANDB_MODE", "online") if tracking.mode == "auto" else tracking.mode
    if mode == "disabled" or ranks.rank() > 0:
        yield None
        return
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Crash reports would quote paths.
    import wandb

    place: dict[str, Any] = _place(tracking.name or "run", folder)

    def open_run(*, online: bool) -> "Run":
        # Only the outermost run stands for a sweep's trial, and not a fold or a stage.
        with nullcontext() if folder.whole is folder else _outside_sweep():
            return init(online=online)

    def init(*, online: bool) -> "Run":
        return wandb.init(
            entity=tracking.entity,
            project=tracking.project or os.environ.get("WANDB_PROJECT", "covnet"),
            dir=folder.path,
            id=_run_id(folder),
            config=public(settings),
            allow_val_change=True,
            mode="online" if online else "offline",
            resume="allow" if online else None,
            reinit="create_new",
            settings=wandb.Settings(silent=True, init_timeout=30, **_PRIVATE),
            **place,
        )

    earlier = list(folder.path.glob("wandb/offline-run-*"))
    run = None
    try:
        if mode == "online" and _logged_in():
            run = open_run(online=True)
            log.info("W&B: %s", run.url)
    except wandb.Error as error:
        log.info("W&B cannot be reached (%s).", str(error).partition("\n")[0])
    if run is None:
        run = open_run(online=False)
        log.info("W&B is offline. `wandb sync RUN/wandb/offline-run-*` uploads a run.")
    exit_code = 1  # `with run` would also print a traceback, even for Ctrl-C or bad input.
    try:
        logger = RunLogger(run, folder.path / "wandb" / "curves.jsonl")
        if logger.journal.exists():
            # An offline session cannot be appended to, and syncing a part of a run erases the
            # rest. So this session takes over from the earlier ones.
            steps = int(folder.best.exists())  # A fitted head logs one step, and has no last.ckpt.
            if folder.last.exists():
                steps = read_checkpoint(folder.last).get("global_step", 0)
            unsent = [session for session in earlier if not any(session.glob("*.synced"))]
            logger.replay(steps, send=run.offline or bool(unsent))
            for session in earlier:
                shutil.rmtree(session)
        yield logger
        exit_code = 0
    finally:
        run.finish(exit_code)


def _logged_in() -> bool:
    """Let W&B look for a key. Without one, opening a run would prompt for it forever."""
    import wandb

    if wandb.run is not None:  # While a user's own run is open, `login` always returns False.
        return not wandb.run.offline
    settings = wandb.setup().settings
    # Printing the user's name would wait for the server.
    was_silent, settings.silent = settings.silent, True
    try:
        return wandb.login(prompt=False, verify=False)
    finally:
        settings.silent = was_silent


def log_results(logger: RunLogger | None, results: Results, *, pictures: bool) -> None:
    """Send the metrics and the curves. Classes go by number, since their names are folders'.

    All goes as plain numbers: W&B stages a table in a local folder, whose path it records.
    """
    if logger is None:
        return
    import wandb

    run, metrics = logger.experiment, results.public
    if metrics.get("withheld"):  # The tested hospital has too few patients in a class.
        return
    level, part = levels(metrics)[0], "val" if metrics.get("set") == "validation" else "test"
    run.summary.update({"protocol": metrics["protocol"], "patients": metrics["patients"]})
    for number, name in enumerate(headline(metrics)[:4]):
        ends = {"value": ""} | ({"low": "_low", "high": "_high"} if number < 2 else {})
        for key, suffix in ends.items():
            run.summary[f"{part}/{level}/{name}{suffix}"] = metrics[level][name][key]
    if not (classes := metrics.get("classes")) or part == "val":
        return
    numbered = {name: f"class {number}" for number, name in enumerate(classes)}
    for key, chart in charts(results.patients, classes).items():
        for name, (xs, ys) in chart.lines.items():
            x, y = (f"test/{key}/{numbered.get(name, name)}/{axis}" for axis in (chart.x, chart.y))
            run.define_metric(x, hidden=True, summary="none")
            run.define_metric(y, step_metric=x, step_sync=False, summary="none")
            for at in sorted({*range(0, len(xs), -(-len(xs) // _CURVE_POINTS)), len(xs) - 1}):
                run.log({x: float(xs[at]), y: float(ys[at])})
    for true, row in enumerate(confusions(results.patients, classes).sum(0).astype(int).tolist()):
        cells = {f"test/confusion/class {true} called {k}": n for k, n in enumerate(row)}
        for key in cells:
            run.define_metric(key, summary="none")
        run.log(cells)
    if pictures and (mistakes := results.appendix.mistakes):
        images = [
            wandb.Image(
                Image.open(io.BytesIO(base64.b64decode(mistake["jpeg"]))),
                caption=f"{numbered[mistake['label']]}, called {numbered[mistake['predicted']]}",
            )
            for mistake in mistakes
        ]
        run.log({"test/errors": images})


def log_ablation(logger: RunLogger | None, ablation: Ablation) -> None:
    """Send each variant's AUC and its difference."""
    if logger is None:
        return
    table = ablation.table[ablation.table["metric"] == "auc"].set_index("model")
    for column, key in {"value": "auc", "difference": "auc_difference"}.items():
        values = table[column].dropna().items()
        logger.experiment.summary.update({f"{key}/{model}": value for model, value in values})
