"""Checks of the built site. Each fault is a warning, and so fails `make docs`."""

import re
import sys
import tempfile
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.util.logging import getLogger

log = getLogger(__name__)

_SHOWN_BY_A_CELL = re.compile(r'class="cell_output [^>]*>\s*(<div[^>]*>)*<(img|iframe)')


def check_pages(app: Sphinx, error: Exception | None) -> None:
    """Warn of a page that shows a path of this machine, and of a notebook that draws no image."""
    if error is not None:
        return
    folders = {Path(app.srcdir).parent, Path(sys.prefix), Path(tempfile.gettempdir()), Path.home()}
    names = "|".join(re.escape(str(folder)) for folder in folders if folder.name)
    for name in sorted(app.env.found_docs):
        page = Path(app.outdir, f"{name}.html").read_text(encoding="utf-8")
        if path := re.search(rf"(?<![\w./])({names})/", page):
            log.warning("The page shows a path of this machine, %s", path[0], location=name)
        if name.startswith("notebooks/") and not _SHOWN_BY_A_CELL.search(page):
            log.warning("The notebook shows no image and no report", location=name)


def setup(app: Sphinx) -> None:
    """Run the checks when the pages are written."""
    app.connect("build-finished", check_pages)
