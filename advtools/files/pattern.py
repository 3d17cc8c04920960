"""How one universal perturbation lies on photos of any size. This needs no torch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import cv2
import numpy as np

from advtools.files.images import Shape
from advtools.models.spec import Frame, Resize

SIDE = 640  # pattern pixels along a photo's long side, for models that do not letterbox


def anchor(frame: Frame, centre: Sequence[float], half: Sequence[float] | np.ndarray, stride: int) -> np.ndarray:
    """The canvas's grid point nearest to `centre` (fractions of the photo) that has `half` pixels of room around it."""
    size = np.array(frame.content[::-1])
    room = np.minimum(half, size / 2)
    return ((np.multiply(centre, size).clip(room, size - room) + frame.offset) / stride).round().astype(int) * stride


@dataclass(frozen=True)
class Placement:
    """With a `centre`, a pattern keeps its proportions and its place on the model's grid; else it is stretched."""

    resize: Resize
    stride: int
    centre: Sequence[float] | None = None
    half: Sequence[float] = (0, 0)  # of a guide's object, in canvas pixels
    tiled: bool = False  # repeat the pattern over the whole photo
    wanted: Sequence[float] | None = None  # the box in fractions of the photo, or of the canvas if `on_canvas`
    on_canvas: bool = False

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Placement":
        return Placement(**{**data, "resize": Resize(**data["resize"])})

    def box(self, shape: Shape) -> np.ndarray:
        """Where the object should appear on a photo, in its pixels."""
        frame = self.resize.frame(shape)
        if self.wanted is None:
            middle = anchor(frame, self.centre or (0.5, 0.5), self.half, self.stride)
            return frame.clip(frame.to_photo(np.r_[middle - self.half, middle + self.half]))
        box = np.multiply(self.wanted, (frame.canvas if self.on_canvas else shape)[::-1] * 2)
        return frame.clip(frame.to_photo(box)) if self.on_canvas else box

    def scale(self, shape: Shape) -> np.ndarray:
        """Pattern pixels to a photo's pixel, x and y."""
        return self.resize.frame(shape).scale if self.resize.mode == "letterbox" else np.full(2, SIDE / max(shape))

    def indices(self, shape: Shape, pattern: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """For each row and column of a photo, that of the pattern with a border of one zero around it."""
        size = np.array([pattern[1], pattern[0]])
        if self.centre is None:
            scale, middle = size / shape[::-1], np.divide(shape[::-1], 2)
        else:
            frame, scale = self.resize.frame(shape), self.scale(shape)
            middle = (anchor(frame, self.centre, self.half, self.stride) - frame.offset) / frame.scale
        places = [
            np.floor((np.arange(side) + 0.5 - middle[i]) * scale[i] + size[i] / 2) for i, side in enumerate(shape[::-1])
        ]
        columns, rows = (
            (own % side if self.tiled else own.clip(-1, side)).astype(int) + 1 for own, side in zip(places, size)
        )
        return rows, columns

    def apply(self, photo: np.ndarray, pattern: np.ndarray) -> np.ndarray:
        rows, columns = self.indices(photo.shape[:2], pattern.shape)
        laid = np.pad(pattern.astype(np.int16), [(1, 1), (1, 1), (0, 0)]).take(columns, 1).take(rows, 0)
        return cv2.add(photo, laid, dtype=cv2.CV_8U)
