"""The `advtools` command: the stages as subcommands, and every failure as one line and an exit code."""

import logging
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import advtools
from advtools import progress, provenance
from advtools.errors import AdvtoolsError, reason

from . import __all__ as names
from . import terminal

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for name in names:
    app.command(name.replace("_", "-"))(getattr(sys.modules[__package__], name))


def _version(asked: bool) -> None:
    if asked:
        print(f"advtools {advtools.__version__}")
        raise typer.Exit


@app.callback()
def _advtools(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """See how easily your object detector or person segmenter is fooled. Start with `advtools audit`."""


def _explained(error: BaseException) -> tuple[str, int] | None:
    if isinstance(error, AdvtoolsError):
        return str(error), error.exit_code
    if isinstance(error, BrokenPipeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return "the next stage in the pipe stopped reading", 1
    if isinstance(error, ImportError) and any(
        library in str(error) for library in ("libGL", "libglib", "libgthread", "libxcb")
    ):
        return "OpenCV needs system libraries; on Debian or Ubuntu run: apt-get install libgl1 libglib2.0-0", 1
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "out of memory; finished work is kept, so run again with a smaller --batch-size", 1
    if isinstance(error, OSError):
        return (
            (
                f"{reason(error)}{f': {error.filename}' if error.filename else ''}; finished work is kept, and the "
                "same command resumes"
            ),
            1,
        )
    return None


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    command, display, notes = (
        provenance.command.set(tuple(arguments)),
        progress.display.set(terminal.bar),
        terminal.Notes(),
    )
    progress.log.addHandler(notes)
    progress.log.setLevel(logging.INFO)
    progress.log.propagate = False
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(arguments, prog_name="advtools")
    except Exception as error:
        if not (explained := _explained(error)):
            raise
        print(f"error: {terminal.plain(explained[0])}", file=sys.stderr)
        sys.exit(explained[1])
    finally:
        progress.log.removeHandler(notes)
        provenance.command.reset(command)
        progress.display.reset(display)
