"""The hooks' log, which also receives every error that must not reach the training loop."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("ckptmon.hooks")


@contextmanager
def never_raising(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("ckptmon could not %s, and training goes on: %s: %s", what, type(error).__name__, error)
