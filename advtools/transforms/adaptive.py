"""Attacking through a defence: the real operation forward, a smooth likeness of it backward (Athalye et al., 2018)."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advtools.attacks.view import as_bytes, as_levels
from advtools.transforms.corruptions import Corruption


def blurred(images: Tensor, size: int, sigma: float) -> Tensor:
    """Gaussian blur with repeated borders, which also suits images smaller than the kernel."""
    taps = torch.softmax(-((torch.arange(size, device=images.device) - size // 2) ** 2) / (2 * sigma**2), 0)
    taps = taps.expand(images.shape[1], 1, 1, size)
    padded = F.pad(images, [size // 2] * 4, mode="replicate")
    return F.conv2d(F.conv2d(padded, taps, groups=len(taps)), taps.transpose(2, 3), groups=len(taps))


def _resampled(images: Tensor, factor: float) -> Tensor:
    small = F.interpolate(
        images, [max(1, round(side * factor)) for side in images.shape[2:]], mode="bilinear", antialias=factor < 0.5
    )
    return F.interpolate(small, images.shape[2:], mode="bilinear")


def _likeness(images: Tensor, kind: str, value: float) -> Tensor:
    if kind in ("blur", "median"):
        return blurred(images, int(value), 0.3 * ((value - 1) / 2 - 1) + 0.8)  # OpenCV's sigma for a size
    if kind == "resize":
        return _resampled(images, value)
    if kind == "jpeg":  # colour is stored at half size, and coarsely
        grey = images.mean(1, keepdim=True)
        return grey + _resampled(images - grey, 0.25)
    return images


def through(images: Tensor, defence: Corruption, rngs: Sequence[np.random.Generator]) -> Tensor:
    if not defence.chain:
        return images
    real = as_levels([defence(as_bytes(image), rng) for image, rng in zip(images, rngs)], images.device) / 255
    for kind, value in defence.chain:
        images = _likeness(images, kind, value)
    return images + (real - images).detach()
