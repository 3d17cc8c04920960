"""Final detections, in the photo's own pixels, and their geometry."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pycocotools import mask as rle

from advtools.names import canonical

type Mask = dict[str, Any]  # COCO run-length code
CROWD = -1.0  # in place of a score, marks a labelled region in which nothing counts, for or against


@dataclass(frozen=True)
class Detections:
    """The default value is the empty one. `masks` is empty, or has an entry for each box, None where not wanted."""

    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0))
    labels: Sequence[str] = ()
    masks: Sequence[Mask | None] = ()

    def __post_init__(self) -> None:
        count = len(self.labels)
        if self.boxes.shape != (count, 4) or self.scores.shape != (count,) or len(self.masks) not in (0, count):
            raise ValueError("boxes, scores, labels and masks differ in number")

    def __len__(self) -> int:
        return len(self.labels)

    def where(self, keep: np.ndarray) -> "Detections":
        rows = np.flatnonzero(keep).tolist()
        masks = [self.masks[i] for i in rows] if self.masks else []
        return Detections(self.boxes[rows], self.scores[rows], [self.labels[i] for i in rows], masks)

    def above(self, conf: float) -> "Detections":
        return self.where(self.scores >= conf)

    def is_a(self, name: str) -> np.ndarray:
        return np.array([label == name for label in self.labels], bool)

    def named(self, name: str) -> "Detections":
        return self.where(self.is_a(name))

    def overlaps(self, other: "Detections") -> np.ndarray:
        """[N, M] IoU, zero between different classes."""
        same = [[canonical(a) == canonical(b) for b in other.labels] for a in self.labels]
        return iou(self.boxes, other.boxes) * np.reshape(same, (len(self), len(other)))

    def to_json(self) -> dict[str, Any]:
        rows = {"boxes": self.boxes.tolist(), "scores": self.scores.tolist()}
        return rows | {"labels": list(self.labels), "masks": list(self.masks)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Detections":
        return Detections(np.reshape(data["boxes"], (-1, 4)), np.array(data["scores"]), data["labels"], data["masks"])


def sides(boxes: np.ndarray) -> np.ndarray:
    """Widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def slices(box: Sequence[int] | np.ndarray) -> tuple[slice, slice]:
    return slice(box[1], box[3]), slice(box[0], box[2])


def area(boxes: np.ndarray) -> np.ndarray:
    return sides(boxes).clip(0).prod(-1)


def intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    low = np.maximum(first[:, None, :2], second[None, :, :2])
    high = np.minimum(first[:, None, 2:], second[None, :, 2:])
    return (high - low).clip(0).prod(-1)


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = intersection(first, second)
    return shared / np.maximum(area(first)[:, None] + area(second)[None] - shared, 1e-9)


def in_pixels(box: Sequence[float] | np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A box in fractions of an image of this shape, in its pixels."""
    return np.multiply(box, [shape[1], shape[0]] * 2)


def in_fractions(box: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return box / np.array([shape[1], shape[0]] * 2)


def mask_box(mask: np.ndarray) -> np.ndarray:
    """The box around a mask that is not empty."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1])


def encode_mask(mask: np.ndarray) -> Mask:
    code = rle.encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(code["size"]), "counts": code["counts"].decode()}


def decode_mask(mask: Mask) -> np.ndarray:
    return rle.decode(mask).astype(bool)
