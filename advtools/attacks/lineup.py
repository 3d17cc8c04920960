"""Photos that take their steps together. They may differ in shape, if each model's windows on them are of one size."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from advtools.attacks.view import Scene, View, as_bytes, as_levels, slices
from advtools.models.predictor import Maps
from advtools.models.surroundings import Surroundings


class Lineup:
    """One scene a row, equal ones side by side. Each row's region lies in the top left corner of the batch."""

    def __init__(self, scenes: Sequence[Scene]) -> None:
        self.scenes, self.device = scenes, scenes[0].device
        self.sizes = [(scene.region[2:] - scene.region[:2]).tolist() for scene in scenes]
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
        parts = []
        for own, part in zip(groups, images.split([len(own) for own in groups]) if len(groups) > 1 else [images]):
            width, height = self.sizes[own[0]]
            cuts = (0, width - self.width, 0, height - self.height)
            parts.append((self.scenes[own[0]], own, F.pad(part, cuts) if any(cuts) else part))
        return parts

    def surroundings(self, which: int, maps: Sequence[Maps]) -> Surroundings:
        """One model's features around each row's window, from its maps of the whole photos."""
        return Surroundings(maps, [view.window.tolist() for view in self.views(which)])
