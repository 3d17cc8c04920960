"""Photos that take their steps together. They may differ in shape, if each model's windows on them are of one size."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advtools.attacks.view import Scene, View, as_bytes, as_levels
from advtools.models.detections import sides, slices
from advtools.models.passes import Delegated, Passes
from advtools.models.predictor import Maps
from advtools.models.surroundings import Surroundings


class _Parts(torch.autograd.Function):
    """Parts of a batch that do not overlap. Plain slices would each hand back a whole, channels-first gradient."""

    @staticmethod
    def forward(context: Any, images: Tensor, places: Sequence[tuple[slice, ...]]) -> tuple[Tensor, ...]:
        context.places, context.shape = places, images.permute(0, 2, 3, 1).shape
        return tuple(images[place] for place in places)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        whole = gradients[0].new_zeros(context.shape).permute(0, 3, 1, 2)
        for place, gradient in zip(context.places, gradients):
            whole[place] = gradient
        return whole, None


class Lineup:
    """One scene a row, equal ones side by side. Each row's region lies in the top left corner of the batch."""

    def __init__(self, scenes: Sequence[Scene]) -> None:
        self.scenes, self.device = scenes, scenes[0].device
        self.sizes = [sides(scene.region).tolist() for scene in scenes]
        self.width, self.height = np.max(self.sizes, 0).tolist()

    def views(self, which: int) -> list[View]:
        """One model's view of each row."""
        return [scene.views[which] for scene in self.scenes]

    def crop(self, photos: Sequence[np.ndarray]) -> Tensor:
        """The regions of 8-bit photos, as levels [B, 3, h, w] on the device."""
        batch = np.zeros((len(photos), self.height, self.width, 3), np.uint8)
        for place, photo, scene, (width, height) in zip(batch, photos, self.scenes, self.sizes):
            place[:height, :width] = photo[slices(scene.region)]
        return as_levels(batch, self.device)

    def paste(self, rows: Sequence[int], photos: Sequence[np.ndarray], images: Tensor) -> list[np.ndarray]:
        """Copies of these rows' 8-bit photos, with their regions replaced by images in [0, 1]."""
        return [self.scenes[row].pasted(photo, pixels) for row, photo, pixels in zip(rows, photos, as_bytes(images))]

    def split(self, images: Tensor, rows: Sequence[int]) -> list[tuple[Scene, list[int], Tensor]]:
        """A batch of these rows by scene: its rows, and their regions alone."""
        groups = [list(own) for _, own in groupby(rows, self.scenes.__getitem__)]
        places, first = [], 0
        for own in groups:
            width, height = self.sizes[own[0]]
            places.append((slice(first, first := first + len(own)), slice(None), slice(height), slice(width)))
        parts = [images] if images[places[0]].shape == images.shape else _Parts.apply(images, places)
        return [(self.scenes[own[0]], own, part) for own, part in zip(groups, parts)]

    def surroundings(self, which: int, maps: Sequence[Maps], passes: Passes | None = None) -> Surroundings:
        """One model's features around each row's window, from its maps of the whole photos."""
        windows = [view.window.tolist() for view in self.views(which)]
        return Delegated(maps, windows, passes) if passes else Surroundings(maps, windows)
