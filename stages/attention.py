from pathlib import Path
from typing import Annotated

from typer import Option

from advtools.settings import Mode

from . import options as o


def attention(
    features: o.Source,
    target: Annotated[str, Option(help="The class of the guide's object, by name.")],
    mode: Annotated[Mode, Option(help="Both kinds of attention, one of them, or neither.")] = "dual",
    heatmap: Annotated[Path | None, Option(help="Also write a PNG of the attention on the guide.")] = None,
    output: o.Output = None,
    model: o.Moved = None,
    device: o.Device = "auto",
) -> Path | None:
    """Find which of a guide's features make its object. One attention file serves any number of attacks."""
    from advtools.jobs import guide as job

    job.attention(Path(features), target, mode, model, o.optional(heatmap), device, output := o.destination(output))
    return output
