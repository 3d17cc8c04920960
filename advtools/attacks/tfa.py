"""TFA's objective (Equation 7): draw a photo's features towards a guide's, weighted by attention. Features only.

Zhang et al., "Object-fabrication Targeted Attack for Object Detection".
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advtools.attacks.view import View
from advtools.files.pattern import anchor
from advtools.models.spec import Frame


@dataclass(frozen=True)
class Guide:
    """A guide's feature maps and attention weights, [C, h, w] by layer, and its object's box on its canvas."""

    features: dict[str, Tensor]
    weights: dict[str, Tensor]
    canvas: tuple[int, int]
    box: np.ndarray
    centre: tuple[float, float] | None = None  # where the object goes, in fractions; None stretches the whole map

    def __post_init__(self) -> None:
        alike = all(
            values.ndim == 3 and values.shape == self.weights[layer].shape for layer, values in self.features.items()
        )
        if not (alike and self.box.shape == (4,) and np.abs(np.r_[self.canvas, self.box]).max() < 20_000):
            raise ValueError("the guide's arrays do not fit together")

    def stored(self, prefix: str) -> dict[str, np.ndarray]:
        arrays = {f"{prefix}.geometry": np.array([*self.canvas, *self.box, *(self.centre or ())], float)}
        for layer in self.features:
            arrays[f"{prefix}.features.{layer}"] = self.features[layer].cpu().numpy()
            arrays[f"{prefix}.weights.{layer}"] = self.weights[layer].cpu().numpy()
        return arrays

    @staticmethod
    def restored(arrays: Any, prefix: str, layers: list[str], device: torch.device) -> "Guide":
        maps = (
            {n: torch.from_numpy(arrays[f"{prefix}.{role}.{n}"]).to(device) for n in layers}
            for role in ("features", "weights")
        )
        height, width, *rest = arrays[f"{prefix}.geometry"].tolist()
        return Guide(next(maps), next(maps), (int(height), int(width)), np.array(rest[:4]), tuple(rest[4:]) or None)

    @property
    def half(self) -> np.ndarray:
        return (self.box[2:] - self.box[:2]) / 2

    def shift(self, frame: Frame, stride: int) -> np.ndarray:
        """How far the object moves, x and y in canvas pixels: whole cells, so that no feature is resampled."""
        assert self.centre is not None
        return anchor(frame, self.centre, self.half, stride) - (self.box[:2] + self.half).round().astype(int)


class FeatureLoss:
    def __init__(self, guide: Guide, view: View) -> None:
        self.guide, self.view = guide, view
        self.layers = [layer for layer, weight in guide.weights.items() if weight.any()]
        self.laid: dict[str, tuple[Tensor, Tensor]] = {}

    def _lay(self, values: Tensor, shape: torch.Size) -> Tensor:
        """One of the guide's maps, over the view's map of this shape."""
        if self.guide.centre is None:
            return F.interpolate(values[None], shape, mode="bilinear")
        cell = 2 ** round(math.log2(self.guide.canvas[1] / values.shape[2]))
        left, top = (
            (self.guide.shift(self.view.frame, self.view.model.stride) - self.view.window[:2]) // cell
        ).tolist()
        room = max(abs(left), abs(top), *shape)
        return F.pad(values[None], [room] * 4)[..., room - top :, room - left :][..., : shape[0], : shape[1]]

    def __call__(self, features: dict[str, Tensor]) -> Tensor:
        losses = []
        for layer, values in features.items():
            if layer not in self.laid:
                guide, shape = self.guide, values.shape[2:]
                self.laid[layer] = (self._lay(guide.features[layer], shape), self._lay(guide.weights[layer], shape))
            wanted, weight = self.laid[layer]
            losses.append((weight * (values.float() - wanted)).square().sum(1).mean((1, 2)))
        return torch.stack(losses).sum(0)
