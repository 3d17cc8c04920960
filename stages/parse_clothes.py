from pathlib import Path
from typing import Annotated

from typer import Option

from advtools.settings import Runtime

from . import options as o


def parse_clothes(
    images: o.Images,
    parser: Annotated[
        str | None, Option(help="An SCHP .onnx file, a Hugging Face segmenter, or a folder of your own masks.")
    ] = None,
    output: o.Output = None,
    device: o.Device = "auto",
    shard: o.Shard = None,
) -> Path | None:
    """Mask everyone's clothes, the first stage of FashionAdv."""
    from advtools.jobs import clothes as job

    job.parse_clothes(
        o.paths(images), parser and str(parser), Runtime(device=device, shard=shard), output := o.destination(output)
    )
    return output
