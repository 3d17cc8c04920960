"""Progress without printing: the library counts, and whoever called it may install a display."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

type Advance = Callable[[float], None]
log = logging.getLogger("advtools")


def ignore(amount: float) -> None:
    """The `Advance` of work that nobody watches."""


@contextmanager
def _unwatched(label: str, total: float) -> Iterator[Advance]:
    yield ignore


display: ContextVar[Callable[[str, float], AbstractContextManager[Advance]]] = ContextVar("display", default=_unwatched)


def track(label: str, total: float) -> AbstractContextManager[Advance]:
    return display.get()(label, total)
