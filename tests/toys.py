"""Tiny models and pictures whose right answers are known."""

import numpy as np
import torch
from own_model import Patches
from PIL import Image

from advtools.models.contract import Candidates
from advtools.models.spec import Resize, Spec

RED = "red patch"


class People(Patches):
    """A segmenter that takes a bright red patch for a person."""

    spec = Spec("toy", ("person", "blue patch"), Resize("letterbox", 128, 128, 32), nms=0.1, masks="prototypes")

    def __init__(self):
        super().__init__()
        self.net[1].weight.data[0, 1:], self.net[1].bias.data[0] = -5, -18

    def forward(self, canvas, near=None):
        found = super().forward(canvas)
        redness = (canvas[:, :1] - canvas[:, 1:].mean(1, keepdim=True) - 0.05)[..., ::2, ::2] * 20
        return Candidates(
            found.boxes, found.logits, coefficients=torch.ones_like(found.logits[..., :1]), prototypes=lambda: redness
        )


class Blind(Patches):
    """Rounds its input, which leaves no gradient."""

    def forward(self, canvas, near=None):
        return super().forward((canvas * 255).round() / 255)


class Dim(Patches):
    """The same classes under other spellings, and needing more colour to see them."""

    spec = Spec("toy", ("Red_Patch", "Blue-Patch"), Patches.spec.resize, nms=0.45)

    def __init__(self):
        super().__init__()
        self.net[1].bias.data -= 3


def picture(seed, shape=(96, 128), patch=None):
    """Grey noise, perhaps with a patch of a colour in the top left corner."""
    pixels = np.random.default_rng(seed).integers(110, 146, (*shape, 3), np.uint8)
    if patch:
        pixels[8:44, 8:44] = patch
    return pixels


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def read(path):
    return np.asarray(Image.open(path)).astype(int)
