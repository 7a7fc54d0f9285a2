"""Weights & Biases, without prompts and without anything that could identify a patient."""

import base64
import io
import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from PIL import Image

from covnet import ranks
from covnet.evaluation.metrics import confusions
from covnet.evaluation.report.curves import charts
from covnet.evaluation.results import Results
from covnet.storage.atomic import write_text

if TYPE_CHECKING:
    from wandb import Run

log = logging.getLogger(__name__)

# Text is sent only under these keys, so a new setting that holds a path is private by default.
_PUBLIC_TEXT = {
    *("task", "kind", "name", "encoder", "pooling", "region", "mask", "scaling", "schedule"),
    *("protocol", "fit", "open_lungs", "accelerator", "strategy", "devices", "precision"),
}
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "x_disable_meta": True,  # the command line, the user and the working folder
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "disable_job_creation": True,
    "host": "covnet",
}


@dataclass(frozen=True)
class Tracking:
    """Where curves, metrics and settings are logged.

    Args:
        mode: `auto` follows `WANDB_MODE`; without it, online if you are logged in, else offline.
        project: The W&B project. By default `WANDB_PROJECT`, or else covnet.
        entity: The W&B team or user.
        pictures: Also upload the report's most confident errors, which show patients' slices.
    """

    mode: Literal["auto", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    pictures: bool = False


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
        if isinstance(value, Mapping) or numeric(value) or key in _PUBLIC_TEXT
    }


def _run_id(folder: Path) -> str:
    """Return the id that the run first logged under, so that a resume continues that W&B run."""
    file = folder / "wandb" / "run-id"
    if not file.exists():
        from_sweep = os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None
        write_text(file, from_sweep or secrets.token_hex(4))
    return file.read_text(encoding="utf-8")


@contextmanager
def tracked(
    tracking: Tracking, folder: Path, recipe: str, settings: Mapping[str, Any]
) -> Iterator["Run | None"]:
    """Open the W&B run of a folder on the first rank. Elsewhere, or if disabled, yield None."""
    mode = os.environ.get("WANDB_MODE", "online") if tracking.mode == "auto" else tracking.mode
    if mode == "disabled" or ranks.rank() > 0:
        yield None
        return
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # crash reports quote paths
    import wandb

    def open_run(*, online: bool) -> "Run":
        return wandb.init(
            entity=tracking.entity,
            project=tracking.project or os.environ.get("WANDB_PROJECT", "covnet"),
            dir=folder,
            id=(identity := _run_id(folder)),
            name=f"{recipe}-{identity}",
            config=public(settings),
            allow_val_change=True,
            mode="online" if online else "offline",
            resume="allow" if online else None,
            reinit="create_new",
            settings=wandb.Settings(silent=True, init_timeout=30, **_PRIVATE),
        )

    run = None
    try:
        if mode == "online" and _logged_in():
            run = open_run(online=True)
            log.info("W&B: %s", run.url)
    except wandb.Error as error:
        log.info("W&B cannot be reached (%s).", str(error).partition("\n")[0])
    if run is None:
        run = open_run(online=False)
        log.info("W&B is offline. `wandb sync %s` uploads the run.", Path(run.dir).parent)
    with run:
        yield run


def _logged_in() -> bool:
    import wandb
    from wandb.sdk.lib.wbauth import authenticate_session

    host = wandb.setup().settings.base_url
    return authenticate_session(host=host, source="covnet", prompt=False) is not None


def log_results(run: "Run", results: Results, *, pictures: bool) -> None:
    """Send the figures and the curves. Classes go by number, since their names are folders'."""
    import wandb

    metrics = results.metrics
    run.summary.update({"protocol": metrics["protocol"], "patients": metrics["patients"]})
    for level in ("slice", "scan"):
        for name, figure in metrics[level].items():
            for key, suffix in (("value", ""), ("low", "_low"), ("high", "_high")):
                run.summary[f"test/{level}/{name}{suffix}"] = figure[key]
    if not (classes := metrics.get("classes")):
        return
    numbered = {name: f"class {number}" for number, name in enumerate(classes)}
    logged: dict[str, Any] = {}
    for key, chart in charts(results.slices, classes).items():
        xs, ys = ([p.tolist() for p in axis] for axis in zip(*chart.lines.values(), strict=True))
        names = [numbered.get(name, name) for name in chart.lines]
        logged[f"test/{key}"] = wandb.plot.line_series(xs, ys, names, chart.title, chart.x)
    confusion = confusions(results.slices, classes).sum(0).astype(int).tolist()
    logged["test/confusion"] = wandb.Table([f"called {n}" for n in numbered.values()], confusion)
    if pictures and (mistakes := results.appendix.mistakes):
        logged["test/errors"] = [
            wandb.Image(
                Image.open(io.BytesIO(base64.b64decode(mistake["jpeg"]))),
                caption=f"{numbered[mistake['label']]}, called {numbered[mistake['predicted']]}",
            )
            for mistake in mistakes
        ]
    run.log(logged)
