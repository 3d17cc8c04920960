"""The command line that each file records, so that a result can be made again."""

import shlex
from collections.abc import Iterable
from contextvars import ContextVar

command: ContextVar[tuple[str, ...]] = ContextVar("command", default=())


def history(*earlier: Iterable[str]) -> list[str]:
    """The commands behind a stage's inputs, then its own."""
    own = [shlex.join(["advtools", *command.get()])] if command.get() else []
    return list(dict.fromkeys([*(line for lines in earlier for line in lines), *own]))
