from pathlib import Path
from typing import Annotated

from typer import Argument

from . import options as o


def merge(
    shards: Annotated[list[Path], Argument(help="Every file of one sharded run.")], output: o.Output = None
) -> Path | None:
    """Join the files that --shard made. Gaps, overlaps and mixed settings are refused."""
    from advtools.jobs import manage as job

    job.merge(o.paths(shards), output := o.destination(output))
    return output
