from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options as o


def extract_features(
    guide: Annotated[Path, Argument(help="A photo that shows the object to fabricate.")],
    model: Annotated[str, Option(help=o.MODEL)],
    layer: Annotated[
        list[str] | None, Option(help="A feature layer. Repeatable. Default: the model family's own.")
    ] = None,
    output: o.Output = None,
    device: o.Device = "auto",
) -> Path | None:
    """Store a guide photo's features, the first stage of TFA."""
    from advtools.jobs import guide as job

    job.extract_features(Path(guide), str(model), o.texts(layer), device, output := o.destination(output))
    return output
