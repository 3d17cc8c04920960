from pathlib import Path
from typing import Annotated, Any

from typer import Option

from . import options as o
from . import terminal


def inspect(file: o.Source, json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> dict[str, Any]:
    """Show a file's kind, settings and provenance, or how far an unfinished run has got."""
    from advtools.jobs import manage as job

    facts = job.inspect(Path(file))
    terminal.show_facts(facts, json)
    return facts
