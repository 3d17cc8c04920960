"""Real corruptions and defences on 8-bit pixels. Each keeps the photo's frame, so boxes and masks stay comparable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from advtools.errors import InputError
from advtools.files import images

type Operation = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]


def jpeg(pixels: np.ndarray, quality: float) -> np.ndarray:
    return images.decode(images.encode(pixels, "JPEG", quality=int(quality)))


def _resize(pixels: np.ndarray, factor: float) -> np.ndarray:
    size = pixels.shape[1::-1]
    other = [max(1, round(side * factor)) for side in size]
    return cv2.resize(cv2.resize(pixels, other, interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR), size)


def _shifted(pixels: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return (pixels + shift.astype(np.float32) * 255).round().clip(0, 255).astype(np.uint8)


def _colour(pixels: np.ndarray, reach: float, rng: np.random.Generator) -> np.ndarray:
    if reach:
        return _shifted(pixels, rng.uniform(-reach, reach, 3))
    return cv2.merge([cv2.equalizeHist(channel) for channel in cv2.split(pixels)])


def _bits(pixels: np.ndarray, bits: float) -> np.ndarray:
    top = 2 ** int(bits) - 1
    return ((np.arange(256) / 255 * top).round() / top * 255).round().astype(np.uint8)[pixels]


def _odd(value: float) -> bool:
    return value % 2 == 1 and 1 <= value <= 99


@dataclass(frozen=True)
class _Kind:
    apply: Operation
    allows: Callable[[float], bool]
    means: str
    levels: tuple[float, float] | None = None  # FashionAdv's easy and hard


_KINDS = {
    "jpeg": _Kind(lambda x, v, _: jpeg(x, v), lambda v: v in range(1, 101), "a quality from 1 to 100"),
    "blur": _Kind(lambda x, v, _: cv2.GaussianBlur(x, (int(v),) * 2, 0), _odd, "an odd kernel size", (5, 9)),
    "median": _Kind(lambda x, v, _: cv2.medianBlur(x, int(v)), _odd, "an odd kernel size"),
    "bits": _Kind(lambda x, v, _: _bits(x, v), lambda v: v in range(1, 9), "a depth from 1 to 8"),
    "resize": _Kind(lambda x, v, _: _resize(x, v), lambda v: 0 < v <= 4, "a factor above 0, up to 4"),
    "scale": _Kind(
        lambda x, v, rng: _resize(x, rng.uniform(1 - v, 1 + v)), lambda v: 0 < v < 1, "a spread below 1", (0.2, 0.5)
    ),
    "colour": _Kind(_colour, lambda v: 0 <= v <= 1, "a shift from 0 (equalise) to 1", (0, 0.2)),
    "noise": _Kind(
        lambda x, v, rng: _shifted(x, rng.uniform(-v, v, x.shape)),
        lambda v: 0 < v <= 1,
        "an amplitude up to 1",
        (0.05, 0.15),
    ),
}
_SPELLINGS = {"jpg": "jpeg", "color": "colour", "bit-depth": "bits", "bitdepth": "bits", "scaling": "scale"}


@dataclass(frozen=True)
class Corruption:
    """A chain such as `jpeg:40` or `resize:0.5+jpeg:75`. The empty chain changes nothing."""

    name: str = "none"
    chain: tuple[tuple[str, float], ...] = ()

    def __call__(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        for kind, value in self.chain:
            pixels = _KINDS[kind].apply(pixels, value, rng)
        return pixels


def in_turn(names: Sequence[str]) -> list[Corruption]:
    """What an adaptive attack cycles through: these, or else the one that changes nothing."""
    return [parse(name) for name in names] or [Corruption()]


def parse(text: str) -> Corruption:
    names, chain = [], []
    for link in text.lower().replace(" ", "").split("+"):
        name, _, level = link.partition(":")
        name = _SPELLINGS.get(name, name)
        if name not in _KINDS:
            raise InputError(f"unknown corruption '{text}'; write KIND:LEVEL with one of {', '.join(_KINDS)}")
        kind = _KINDS[name]
        named = dict(zip(("easy", "hard"), kind.levels or ()))
        value = named.get(level, float(level) if level.replace(".", "", 1).isdecimal() else -1)
        if not kind.allows(value):
            raise InputError(f"'{text}': {name} takes {kind.means}{', easy or hard' if named else ''}")
        names.append(f"{name}:{level if level in named else format(value, 'g')}")
        chain.append((name, value))
    return Corruption("+".join(names), tuple(chain))
