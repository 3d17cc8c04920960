"""The settings of each attack, checked once. A None means "the method's own default". Importing this is cheap."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from advtools.errors import InputError

Preset = Literal["tuned", "paper"]
Backend = Literal["onnx", "torch"]
Format = Literal["png", "yolo", "coco", "compare", "delta"]
Mode = Literal["dual", "class", "spatial", "none"]
Fabricator = Literal["tfa", "direct", "tog", "caa", "noise"]
Hider = Literal["fashion", "noise", "fgsm", "bim", "pgd", "deepfool", "tadv", "colorfool", "cadv"]
TRANSFORMS = ("perspective", "blur", "colour", "noise", "jpeg")
LOSSES = ("class", "mask", "ssim", "tv", "content", "style")
EOT = "jpeg:75"  # what `--eot` makes a fabrication survive
DEFAULT_BOX = (0.3, 0.3, 0.7, 0.7)
TILE_BOX = (0.37, 0.37, 0.63, 0.63)  # the middle one of a tiled universal perturbation's objects


def levels(value: str | float, option: str) -> float:
    """A number of 0-255 levels; `8/255` is 8."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(/\s*255(\.0*)?\s*)?", str(value))
    if not match or not 0 < float(match[1]) <= 255:
        raise InputError(f"{option} takes 0-255 levels above zero, such as 8 or 8/255, not '{value}'")
    return float(match[1])


def parse_eps(value: str | float) -> int:
    eps = levels(value, "--eps")
    if eps < 1:
        raise InputError(
            f"--eps is in 0-255 levels, and {eps:g} of a level is lost when a photo is saved; "
            f"for {eps:g} of the full range, write --eps {max(1, round(eps * 255))}"
        )
    if eps % 1:
        raise InputError(f"--eps takes whole levels, as 8-bit photos do: {math.floor(eps)} or {math.ceil(eps)}")
    return int(eps)


def parse_step_size(value: str | float) -> float:
    return levels(value, "--step-size")


def parse_duration(value: str | float) -> float:
    """Seconds, from `90s`, `10m` or `2h`. A bare number could mean any of them."""
    if not isinstance(value, str):
        return float(value)
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(s|sec|seconds?|m|min|minutes?|h|hours?)\s*", value.lower())
    if not match or not float(match[1]):
        raise InputError(f"--budget takes a time with its unit, such as 90s, 10m or 2h, not '{value}'")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2][0]]


def parse_transforms(wanted: str, without: Sequence[str] = ()) -> tuple[str, ...]:
    def named(text: str) -> set[str]:
        words = set(re.findall(r"[^,\s]+", text.lower().replace("color", "colour"))) - {"none"}
        if unknown := words - {*TRANSFORMS, "all"}:
            raise InputError(f"no transform is called '{min(unknown)}'; there are {', '.join(TRANSFORMS)}")
        return set(TRANSFORMS) if "all" in words else words

    return tuple(name for name in TRANSFORMS if name in named(wanted) - named(",".join(without)))


def parse_box(value: str | tuple[float, ...]) -> tuple[float, float, float, float]:
    try:
        x0, y0, x1, y1 = map(float, re.split(r"[,\s]+", value.strip(" []()")) if isinstance(value, str) else value)
    except ValueError:
        x0 = y0 = x1 = y1 = 0
    if not (0 <= x0 < x1 <= 1 and 0 <= y0 < y1 <= 1):
        raise InputError(f"--box takes x0,y0,x1,y1 in fractions of the image, such as 0.3,0.3,0.7,0.7, not '{value}'")
    return x0, y0, x1, y1


def _choice(value: str, choices: object, option: str) -> None:
    if value not in get_args(choices):
        raise InputError(f"{option} is one of {', '.join(get_args(choices))}, not '{value}'")


def check_conf(conf: float) -> None:
    if not 0 < conf < 1:
        raise InputError(f"--conf lies between 0 and 1, not {conf:g}")


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """How work is done. None of this changes a result by more than rounding does."""

    device: str = "auto"
    backend: Backend | None = None
    batch_size: int | None = None
    shard: str | None = None
    compile: bool = False


@dataclass(frozen=True, kw_only=True)
class _Attack:
    eps: int | None = None
    preset: Preset = "tuned"
    steps: int | None = None
    step_size: float | None = None
    conf: float = 0.5
    defences: tuple[str, ...] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        check_conf(self.conf)
        _choice(self.preset, Preset, "--preset")
        object.__setattr__(self, "eps", None if self.eps is None else parse_eps(self.eps))
        if self.seed < 0 or (self.steps is not None and self.steps < 1):
            raise InputError("--steps must be at least 1, and --seed at least 0")


@dataclass(frozen=True, kw_only=True)
class Fabrication(_Attack):
    method: Fabricator = "direct"
    eps: int = 16
    target: str | None = None
    box: tuple[float, float, float, float] | None = None
    eot: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _choice(self.method, Fabricator, "--method")
        object.__setattr__(self, "box", None if self.box is None else parse_box(self.box))


@dataclass(frozen=True, kw_only=True)
class Hiding(_Attack):
    method: Hider = "fashion"
    transforms: tuple[str, ...] = TRANSFORMS
    weights: dict[str, float] = field(default_factory=dict)  # by name in LOSSES
    style_net: str | None = None
    regions: str | None = None  # ColorFool's scene segmenter
    coloriser: str | None = None  # cAdv's checkpoint

    def __post_init__(self) -> None:
        super().__post_init__()
        _choice(self.method, Hider, "--method")
