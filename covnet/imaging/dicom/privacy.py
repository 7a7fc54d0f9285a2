"""Keeping pydicom from quoting a header in a warning, a log or an error."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pydicom

from covnet.errors import CovnetError, is_out_of_memory
from covnet.imaging.refusal import UnreadableError

DAMAGED = "The DICOM file is truncated or damaged. Copy or export it again."

# Warning filters and log levels belong to the process, so threads take turns.
_LOCK = threading.RLock()


@contextmanager
def unquoted(path: Path, reason: str = DAMAGED) -> Iterator[None]:
    """Silence pydicom while it works on `path`, and turn whatever it raises into `reason`."""
    logger = pydicom.config.logger
    with _LOCK, warnings.catch_warnings(action="ignore"):
        level = logger.level
        logger.setLevel(logging.CRITICAL + 1)
        try:
            yield
        except CovnetError:
            raise
        except PermissionError:
            raise UnreadableError(path, "Permission denied. Make it readable.") from None
        # pydicom parses lazily, and a damaged value can surface as any built-in error.
        except Exception as error:
            if is_out_of_memory(error):
                raise MemoryError from None
            raise UnreadableError(path, reason) from None
        finally:
            logger.setLevel(level)
