from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from advtools.settings import Runtime

from . import options as o


def select_style(
    clothes: o.Source,
    styles: Annotated[
        Path | None, Option(help="Photos of garments or fabrics. Default: built-in generated fabrics.")
    ] = None,
    strategy: Annotated[
        Literal["nearest", "random"], Option(help="The lowest texture transfer cost, or a seeded draw.")
    ] = "nearest",
    output: o.Output = None,
    style_net: o.StyleNet = None,
    preset: o.Preset = "tuned",
    seed: o.Seed = 0,
    device: o.Device = "auto",
    shard: o.Shard = None,
) -> Path | None:
    """Choose a fabric for each photo's clothes."""
    from advtools.jobs import clothes as job

    runtime, output = Runtime(device=device, shard=shard), o.destination(output)
    job.select_style(Path(clothes), o.optional(styles), strategy, style_net, preset, seed, runtime, output)
    return output
