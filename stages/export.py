from pathlib import Path
from typing import Annotated

from typer import Option

from advtools.settings import Format

from . import options as o

FORMATS = (
    "png: the attacked photos, or a clothes file's masks. yolo, coco: with their true labels. compare: before and "
    "after, with boxes. delta: the change, amplified."
)


def export(
    file: o.Source,
    output: o.Folder,
    images: o.Unseen = None,
    format: Annotated[Format, Option(help=FORMATS)] = "png",
    labels: o.Labels = None,
    model: Annotated[
        str | None, Option(help="For compare: the model whose boxes are drawn. Default: the file's.")
    ] = None,
) -> list[Path]:
    """Write a file's photos as PNGs, each at its own size."""
    from advtools.jobs import export as job

    return job.export(Path(file), Path(output), o.paths(images), format, o.optional(labels), model)
