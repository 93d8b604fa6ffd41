"""weldnn's loggers. Importing `logging` is a tenth of a warm start, which has nothing to log."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging


@functools.cache
def logger(module: str) -> logging.Logger:
    """Silent until the program sets logging up."""
    import logging

    found = logging.getLogger(module)
    found.addHandler(logging.NullHandler())
    return found
