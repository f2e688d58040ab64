"""The `openrlhf_actor` logger, which says once for each Actor what is in use."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("openrlhf_actor")
_said: ContextVar[set[str] | None] = ContextVar("said", default=None)


@contextmanager
def reporting(said: set[str]) -> Iterator[None]:
    """Turns `report` on. `said` collects the messages, so that its owner logs each of them once."""
    token = _said.set(said)
    try:
        yield
    finally:
        _said.reset(token)


def report(message: str) -> None:
    """Logs `message` at INFO, unless it was said before or no `reporting` block is open."""
    said = _said.get()
    if said is not None and message not in said and logger.isEnabledFor(logging.INFO):
        said.add(message)
        logger.info(message)
