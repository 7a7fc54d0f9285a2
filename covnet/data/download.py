"""Fetching a dataset so that its folder appears whole or not at all."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

from covnet.errors import CovnetError
from covnet.storage.atomic import PARTIAL

log = logging.getLogger(__name__)


def create_whole(root: Path, fill: Callable[[Path], object]) -> None:
    """Fill a scratch folder, and give it the name `root` only once that has succeeded."""
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=root.parent) as scratch:
        staged = Path(scratch, root.name)
        staged.mkdir()
        fill(staged)
        try:
            staged.replace(root)
        except OSError:
            if not root.is_dir():  # otherwise another job was quicker
                raise


def download(title: str, root: Path, fill: Callable[[Path], object], by_hand: str) -> None:
    """Download a dataset to `root`. If that fails, say what to put there `by_hand`."""
    log.info("Downloading %s to %s", title, root)
    try:
        create_whole(root, fill)
    # kagglehub, pooch, requests and zipfile share no narrower base class.
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}"
        raise CovnetError(
            f"{title} is not in {root}, and downloading it failed ({cause}).\n{by_hand}\n"
            "If you have it elsewhere, set COVNET_DATA or --data.root."
        ) from error
