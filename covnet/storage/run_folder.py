"""A run's folder: its files, and the lock that keeps a second job out."""

import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from covnet.errors import CovnetError
from covnet.process import ranks
from covnet.storage.atomic import PARTIAL
from covnet.storage.coverage import SLICE, coverage_fault
from covnet.storage.tables import read_csv
from covnet.storage.text import read_text

METRICS, ROSTER = "metrics.json", "roster.zip"
_TABLES = ("predictions.csv", "scans.csv", "patients.csv")
_REPORTS = ("report.html", "report.json", "cases.html", "ablation.csv", "ablation.tex")
_FOLD = re.compile(r"fold-(0|[1-9][0-9]*)")
_LOCK = ".lock"
# The loader processes of a killed job take a few seconds to notice and let go.
LOCK_WAIT_SECONDS = 8


@dataclass(frozen=True)
class RunFolder:
    """The folder of a run, or of a cross-validation with a run per fold."""

    path: Path

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        """Return the run at a path, which must hold one."""
        run = cls(Path(path).expanduser())
        if not run.config.is_file():
            raise CovnetError(
                f"{path} is not a run's folder: it has no config.yaml. Runs lie in runs/<recipe>/."
            )
        return run

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """Return the run that a folder is, or that a checkpoint lies in; None for a lone one."""
        near = [path.parent, path.parent.parent] if path.is_file() else [path]
        runs = (run for run in map(cls, near) if run.config.is_file())
        return next((run for run in runs if run.split.exists() or run.is_crossval), None)

    @classmethod
    def new(cls, parent: Path) -> "RunFolder":
        """Name a folder after the time, so that no other job takes it too."""
        return cls(parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")

    @classmethod
    def checkpoint_of(cls, path: str | Path) -> Path:
        """Return a run's best checkpoint, or the path itself if it is a file."""
        path = Path(path).expanduser()
        run = cls(path)
        file = (run.exported if run.exported.exists() else run.best) if path.is_dir() else path
        if not file.exists() and run.plan.exists():
            raise CovnetError(f"{path} is an ablation. Choose a variant in {path / 'repeat-0'}.")
        if not file.exists():
            raise CovnetError(f"There is no checkpoint {file}. Pass the folder of a trained run.")
        return file

    @property
    def config(self) -> Path:
        """Every setting."""
        return self.path / "config.yaml"

    @property
    def plan(self) -> Path:
        """An ablation's variants and repeats."""
        return self.path / "ablation.yaml"

    @property
    def split(self) -> Path:
        """The cohort with each slice's part."""
        return self.path / "split.csv"

    @property
    def sources(self) -> Path:
        """The record of what the run's results came from."""
        return self.path / "sources.json"

    @property
    def roster(self) -> Path:
        """What it takes to recognise the patients. Folds and stages share that of their run."""
        file = self.path / ROSTER
        return self.parent.roster if (self.is_fold or self.is_stage) and not file.exists() else file

    @property
    def inherited(self) -> Path:
        """The folder with the patients of the weights that the run started from."""
        is_nested = self.is_fold or self.is_stage
        return self.parent.inherited if is_nested else self.path / "inherited"

    @property
    def best(self) -> Path:
        """The model of the best epoch."""
        return self.path / "best.ckpt"

    @property
    def last(self) -> Path:
        """The state after the last whole epoch, from which training resumes."""
        return self.path / "last.ckpt"

    @property
    def exported(self) -> Path:
        """The checkpoint in a folder that `export` wrote."""
        return self.path / "model.ckpt"

    @property
    def metrics(self) -> Path:
        """The results, which are written last."""
        return self.path / METRICS

    @property
    def validation(self) -> "RunFolder":
        """Where a run that leaves its test set alone has its results."""
        return RunFolder(self.path / "validation")

    @property
    def before(self) -> "RunFolder":
        """Where an adapted model has the results of the model that it came from."""
        return RunFolder(self.path / "before")

    @property
    def is_adapted(self) -> bool:
        """Whether `covnet adapt` wrote it."""
        return self.before.metrics.exists()

    @property
    def results(self) -> "RunFolder":
        """The folder with the test results or, if there are none, the validation results."""
        is_tested = self.metrics.exists() or not self.validation.metrics.exists()
        return self if is_tested else self.validation

    def fold(self, number: int) -> "RunFolder":
        """Return a fold's run."""
        return RunFolder(self.path / f"fold-{number}")

    @property
    def is_fold(self) -> bool:
        """Whether it is one of a cross-validation's runs."""
        return self.number is not None

    @property
    def is_stage(self) -> bool:
        """Whether it trains a U-Net or a CNN for the run around it."""
        return self._full.name.startswith("stage-") and self.parent.split.exists()

    @property
    def whole(self) -> "RunFolder":
        """The folder of the command that made it: a run, a cross-validation or an ablation."""
        if self.is_fold or self.is_stage:
            return self.parent.whole
        is_variant = self._full.parent.name.startswith("repeat-")
        return self.parent.parent if is_variant and self.parent.parent.plan.exists() else self

    @property
    def number(self) -> int | None:
        """Which fold of a cross-validation it is, if any."""
        match = _FOLD.fullmatch(self._full.name)
        return int(match[1]) if match and self.parent.config.exists() else None

    @property
    def parent(self) -> "RunFolder":
        """The folder around it: a fold's cross-validation, or a stage's run."""
        return RunFolder(self._full.parent)

    @property
    def _full(self) -> Path:
        return Path(os.path.abspath(self.path))  # noqa: PTH100  (`resolve` would follow links)

    def frozen(self, key: str) -> list[Path]:
        """Return where a fold's frozen backbone is written, and where else it may lie."""
        return [folder.path / "frozen" / f"{key}.ckpt" for folder in (self.whole, self.parent)]

    @property
    def fold_folders(self) -> dict[int, "RunFolder"]:
        """The folds that have a folder, by their number. Any may be missing or untrained."""
        matches = (_FOLD.fullmatch(path.name) for path in self.path.glob("fold-*") if path.is_dir())
        return {n: self.fold(n) for n in sorted(int(match[1]) for match in matches if match)}

    @property
    def has_begun(self) -> bool:
        """Whether a run has more than its settings."""
        return any(path.exists() for path in (self.split, self.best, self.results.metrics))

    @property
    def is_crossval(self) -> bool:
        """Whether it is a cross-validation, even one that has lost all its folds."""
        if self.split.exists() or self.best.exists():
            return False
        return bool(self.fold_folders or (self.config.exists() and self._pooled_count()))

    @property
    def folds(self) -> list["RunFolder"]:
        """All runs of a cross-validation, which must lack none; none for a single run."""
        if not self.is_crossval:
            return []
        if gap := self.gap():
            raise CovnetError(
                f"{self.path} is not a whole cross-validation: {gap}. Train what is missing with "
                f"--resume {self.path}, or give the folder of one fold."
            )
        return [fold for fold in self.fold_folders.values() if fold.has_begun]

    def gap(self) -> str | None:
        """Say why a cross-validation's folds do not test everyone once, if they do not."""
        data = read_stored(self.config, yaml.safe_load).get("data") or {}
        by_group = bool(data.get("group"))
        begun = {number: fold for number, fold in self.fold_folders.items() if fold.has_begun}
        # How many groups there are, only the data and the splits can tell.
        least = self._pooled_count() if by_group else data.get("folds", 0)
        count = max(least, max(begun, default=0) + 1)
        if missing := [self.fold(n).path.name for n in range(count) if n not in begun]:
            return f"it lacks {', '.join(missing)}"
        if not (data and all(fold.split.exists() for fold in begun.values())):
            return None
        splits = [read_csv(fold.split, only=[*SLICE, "part"]) for fold in begun.values()]
        return coverage_fault(splits, by_group=by_group)

    def _pooled_count(self) -> int:
        return len(read_stored(self.results.metrics, json.loads).get("folds", ()))

    def discard_results(self) -> None:
        """Remove the results, and first the file that marks them as finished."""
        for name in (METRICS, *_TABLES, *_REPORTS):
            (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(self.path / "paper", ignore_errors=True)

    def require_empty(self) -> None:
        """Refuse a folder that holds anything, since nothing is ever overwritten."""
        if self.path.exists() and (
            not self.path.is_dir()
            or any(not entry.name.startswith((_LOCK, PARTIAL)) for entry in self.path.iterdir())
        ):
            is_run = self.config.exists() and not self.is_adapted
            resume = f", or continue that run with --resume {self.path}" * is_run
            raise CovnetError(
                f"{self.path} already exists and is not empty. Choose another folder{resume}."
            )

    def discard_if_unused(self) -> None:
        """Remove a folder of runs that holds nothing but settings, as bad input leaves it."""
        files = [path for path in self.path.rglob("*") if path.is_file()]
        if all(path.name in (self.config.name, self.plan.name, _LOCK) for path in files):
            shutil.rmtree(self.path, ignore_errors=True)

    @contextmanager
    def locked(self, wait: float | None = None) -> Iterator[None]:
        """Keep other jobs out. The system lifts the lock if this job dies.

        A folder that is created for the lock is removed again if nothing was written to it.
        """
        new = [path for path in (self.path, *self.path.parents) if not path.exists()]
        lock = FileLock(self.path / _LOCK, timeout=LOCK_WAIT_SECONDS if wait is None else wait)

        def acquire() -> None:
            _create(self.path)
            try:
                lock.acquire()
            except Timeout:
                raise CovnetError(
                    f"Another job is writing to {self.path}. Wait for it, or stop it first."
                ) from None
            except OSError as error:
                raise CovnetError(f"Cannot write to {self.path}: {error.strerror}.") from error
            for leftover in self.path.glob(f"{PARTIAL}*"):
                leftover.unlink()

        ranks.on_first(acquire)
        try:
            yield
        finally:
            if lock.is_locked and new and {p.name for p in self.path.iterdir()} <= {_LOCK}:
                (self.path / _LOCK).unlink(missing_ok=True)
                with suppress(OSError):  # A parent folder may now hold another job's run.
                    for path in new:
                        path.rmdir()
            lock.release()


def read_stored(path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
    """Return what a run's file holds, or nothing if there is none."""
    try:
        return dict(parse(read_text(path))) if path.is_file() else {}
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise CovnetError(f"Cannot read {path}. Restore the run's file.") from error


def _create(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CovnetError(f"Cannot create {path}: {error.strerror}. Choose another.") from error
