"""TFA's objective (Equation 7): draw a photo's features towards a guide's, weighted by attention. Features only.

Zhang et al., "Object-fabrication Targeted Attack for Object Detection".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advtools.attacks.view import View
from advtools.files.pattern import anchor
from advtools.models.detections import sides
from advtools.models.spec import Frame
from advtools.models.surroundings import stride_of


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
        return sides(self.box) / 2

    def shift(self, frame: Frame, stride: int) -> np.ndarray:
        """How far the object moves, x and y in canvas pixels: whole cells, so that no feature is resampled."""
        assert self.centre is not None
        return anchor(frame, self.centre, self.half, stride) - (self.box[:2] + self.half).round().astype(int)


class FeatureLoss:
    """For a batch with one view a row."""

    def __init__(self, guide: Guide, views: Sequence[View]) -> None:
        self.guide, model = guide, views[0].model
        self.layers = [layer for layer, weight in guide.weights.items() if weight.any()]
        shifts = [guide.shift(view.frame, model.stride) - view.window[:2] if guide.centre else (0, 0) for view in views]
        self.shifts, own = np.unique(np.array(shifts), axis=0, return_inverse=True)
        self.own = torch.from_numpy(own).to(model.device)  # each row's shift
        self.laid: dict[str, list[Tensor]] = {}

    def _lay(self, values: Tensor, shape: torch.Size, shift: np.ndarray) -> Tensor:
        """One of the guide's maps, over a view's map of this shape."""
        if self.guide.centre is None:
            return F.interpolate(values[None], shape, mode="bilinear")
        left, top = (shift // stride_of(self.guide.canvas[1], values.shape[2])).tolist()
        room = max(abs(left), abs(top), *shape)
        return F.pad(values[None], [room] * 4)[..., room - top :, room - left :][..., : shape[0], : shape[1]]

    def __call__(self, features: dict[str, Tensor], rows: Tensor) -> Tensor:
        losses = []
        for layer, values in features.items():
            if layer not in self.laid:
                self.laid[layer] = [
                    torch.cat([self._lay(maps[layer], values.shape[2:], shift) for shift in self.shifts])
                    .permute(0, 2, 3, 1)
                    .contiguous()
                    for maps in (self.guide.features, self.guide.weights)
                ]
            wanted, weight = (maps if len(maps) == 1 else maps[self.own[rows]] for maps in self.laid[layer])
            losses.append((weight * (values.permute(0, 2, 3, 1).float() - wanted)).square().sum(3).mean((1, 2)))
        return torch.stack(losses).sum(0)
