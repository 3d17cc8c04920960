from pathlib import Path
from typing import Annotated

from typer import Option

from advtools.settings import LOSSES, TRANSFORMS, Hider, Hiding, Runtime, parse_eps, parse_transforms

from . import options as o

Weight = Annotated[float | None, Option(min=0, help="This loss's weight; 0 switches it off. Default: the preset's.")]


def eot_attack(
    styled: o.Source,
    model: Annotated[list[str], Option(help=f"{o.MODEL} Repeat it to attack several together.")],
    output: o.Output = None,
    method: Annotated[Hider, Option(help="FashionAdv, or a baseline that changes the whole photo.")] = "fashion",
    preset: o.Preset = "tuned",
    steps: o.Steps = None,
    step_size: o.StepSize = None,
    transforms: Annotated[
        str, Option(help=f"Those to draw from, with commas, or all or none: {', '.join(TRANSFORMS)}.")
    ] = "all",
    without: Annotated[list[str] | None, Option(help="A transform to leave out. Repeatable.")] = None,
    class_weight: Weight = None,
    mask_weight: Weight = None,
    ssim_weight: Weight = None,
    tv_weight: Weight = None,
    content_weight: Weight = None,
    style_weight: Weight = None,
    style_net: o.StyleNet = None,
    eps: Annotated[
        float | None, Option(parser=parse_eps, metavar="LEVELS", help="Bounds noise, fgsm, bim and pgd. Default: 8.")
    ] = None,
    regions: Annotated[
        str | None, Option(help="For colorfool: an ADE20K segmenter, or `people` to spare only those.")
    ] = None,
    coloriser: Annotated[str | None, Option(help="For cadv: the colourisation network's checkpoint.")] = None,
    defence: o.Adapt = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    shard: o.Shard = None,
    compile: o.Compile = False,
) -> Path | None:
    """Retexture people's clothes, so that the model no longer finds them."""
    given = dict(locals())
    weights = {name: given[f"{name}_weight"] for name in LOSSES if given[f"{name}_weight"] is not None}
    settings = o.fill(Hiding, given, weights=weights, transforms=parse_transforms(transforms, o.texts(without)))
    from advtools.jobs import hide as job

    job.eot_attack(Path(styled), o.texts(model), settings, o.fill(Runtime, given), output := o.destination(output))
    return output
