"""A run's folder: its files, and the lock that keeps a second job out."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from covnet import ranks
from covnet.errors import CovnetError
from covnet.storage.atomic import PARTIAL

METRICS = "metrics.json"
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
        runs = (cls(folder) for folder in near)
        return next((r for r in runs if r.config.is_file() and (r.split.exists() or r.folds)), None)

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
        if not file.exists():
            raise CovnetError(f"There is no checkpoint {file}. Pass the folder of a trained run.")
        return file

    @property
    def config(self) -> Path:
        """Every setting."""
        return self.path / "config.yaml"

    @property
    def split(self) -> Path:
        """The cohort with each slice's part."""
        return self.path / "split.csv"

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
        parent = RunFolder(self.path.absolute().parent)
        return parent.config.exists() and RunFolder(self.path.absolute()) in parent.folds

    def frozen(self, key: str) -> Path:
        """Return the file of a frozen backbone that this fold shares with the others."""
        return self.path.absolute().parent / "frozen" / f"{key}.ckpt"

    @property
    def folds(self) -> list["RunFolder"]:
        """A cross-validation's runs; none for a single run."""
        folds: list[RunFolder] = []
        while self.fold(len(folds)).path.is_dir():
            folds.append(self.fold(len(folds)))
        return folds

    def require_empty(self) -> None:
        """Refuse a folder that holds anything, since nothing is ever overwritten."""
        if self.path.exists() and (
            not self.path.is_dir()
            or any(not entry.name.startswith((_LOCK, PARTIAL)) for entry in self.path.iterdir())
        ):
            resume = f", or continue that run with --resume {self.path}" * self.config.exists()
            raise CovnetError(
                f"{self.path} already exists and is not empty. Choose another folder{resume}."
            )

    def discard_if_unused(self) -> None:
        """Remove a cross-validation that holds nothing but settings, as bad input leaves it."""
        files = [path for path in self.path.rglob("*") if path.is_file()]
        if all(path.name in (self.config.name, _LOCK) for path in files):
            for path in files:
                path.unlink()
            with suppress(OSError):
                for folder in (*self.folds, self):
                    folder.path.rmdir()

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
                with suppress(OSError):  # a parent holds another job's folder by now
                    for path in new:
                        path.rmdir()
            lock.release()


def _create(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CovnetError(f"Cannot create {path}: {error.strerror}. Choose another.") from error
