"""What there is to know about a model without loading it: classes, resizing and post-processing."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import cv2
import numpy as np
from PIL import Image

from advtools.files.images import Shape
from advtools.models.detections import slices

PAD = 114  # YOLO's grey


@dataclass(frozen=True)
class Frame:
    """Where a photo lies on the network's input, its canvas."""

    photo: Shape
    content: Shape
    canvas: Shape

    @property
    def offset(self) -> np.ndarray:
        """x, y of the photo's corner on the canvas."""
        return (np.subtract(self.canvas, self.content) // 2)[::-1]

    @property
    def box(self) -> np.ndarray:
        """The whole photo, on the canvas."""
        return np.r_[self.offset, self.offset + self.content[::-1]]

    @property
    def scale(self) -> np.ndarray:
        return np.divide(self.content, self.photo)[::-1]

    def to_canvas(self, boxes: np.ndarray) -> np.ndarray:
        return boxes * np.tile(self.scale, 2) + np.tile(self.offset, 2)

    def to_photo(self, boxes: np.ndarray) -> np.ndarray:
        return (boxes - np.tile(self.offset, 2)) / np.tile(self.scale, 2)

    def clip(self, boxes: np.ndarray) -> np.ndarray:
        return boxes.clip(0, self.photo[::-1] * 2)


@dataclass(frozen=True)
class Resize:
    """A family's own resizing.

    letterbox: fit inside height x width, then pad evenly to a multiple of `multiple` (0: to the whole size).
    shortest: the short side becomes `height` unless the long side would pass `width`; sides are cut to `multiple`.
    stretch: exactly height x width.
    """

    mode: Literal["letterbox", "shortest", "stretch"]
    height: int
    width: int
    multiple: int = 1
    method: Literal["bytes", "float", "antialias"] = "bytes"  # all bilinear; "float" does not round afterwards

    def frame(self, shape: Shape) -> Frame:
        height, width = shape
        if self.mode == "stretch":
            return Frame(shape, (self.height, self.width), (self.height, self.width))
        if self.mode == "letterbox":
            scale = min(self.height / height, self.width / width)
            content = (max(1, round(height * scale)), max(1, round(width * scale)))
            padded = [side + -side % self.multiple for side in content] if self.multiple else (self.height, self.width)
            return Frame(shape, content, (padded[0], padded[1]))
        if self.method == "antialias":  # Hugging Face rounds the short side and truncates the long one
            short = min(self.height, self.width * min(shape) / max(shape))
            long = int(short * max(shape) / min(shape))
            sides = [round(short), long] if height <= width else [long, round(short)]
        else:
            sides = [int(side * min(self.height / min(shape), self.width / max(shape))) for side in shape]
        height, width = (max(side - side % self.multiple, 32) for side in sides)
        return Frame(shape, (height, width), (height, width))

    def scaled(self, pixels: np.ndarray, shape: Shape) -> np.ndarray:
        if pixels.shape[:2] == shape:
            return pixels
        if self.method == "antialias":
            return np.asarray(Image.fromarray(pixels).resize(shape[::-1], Image.Resampling.BILINEAR))
        return cv2.resize(pixels.astype(np.float32) if self.method == "float" else pixels, shape[::-1])

    def canvas(self, pixels: np.ndarray) -> tuple[np.ndarray, Frame]:
        """The network's input, [1, 3, H, W] in [0, 1], as the family's own predictor would make it."""
        frame = self.frame(pixels.shape[:2])
        canvas = np.full((1, 3, *frame.canvas), PAD / 255, np.float32)
        content = canvas[0, :, *slices(frame.box)]
        for plane, values in zip(content, cv2.split(self.scaled(pixels, frame.content))):
            np.divide(values, np.float32(255), out=plane)
        return canvas, frame


@dataclass(frozen=True)
class Spec:
    family: str
    names: tuple[str, ...]
    resize: Resize
    nms: float | None = None  # IoU above which the weaker of two boxes of a class goes
    fast_nms: bool = False  # YOLACT's: a suppressed box still suppresses others
    multi_label: bool = False  # a candidate may be reported under several classes
    most: int = 300
    masks: Literal["prototypes", "boxed"] | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"names": list(self.names)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Spec":
        return Spec(**{**data, "names": tuple(data["names"]), "resize": Resize(**data["resize"])})
