"""How a photo reaches a model during an attack: differentiably, and cropped to the part that matters."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advtools.files.images import Shape
from advtools.models.contract import Detector
from advtools.models.spec import PAD


def _outward(box: np.ndarray, grid: int, shape: Shape) -> np.ndarray:
    """The smallest box on the grid that holds `box`, inside an image of this shape."""
    snapped = np.r_[np.floor(box[:2] / grid), np.ceil(box[2:] / grid)] * grid
    return snapped.clip(0, shape[::-1] * 2).astype(int)


def grown(box: np.ndarray, margin: float | np.ndarray) -> np.ndarray:
    return np.r_[box[:2] - margin, box[2:] + margin]


def slices(box: Sequence[int] | np.ndarray) -> tuple[slice, slice]:
    return slice(box[1], box[3]), slice(box[0], box[2])


class View:
    """One model's window on photos of one shape: the whole canvas, or the part `margin` pixels around `focus`."""

    def __init__(self, model: Detector, shape: Shape, focus: np.ndarray | None = None, margin: float = 0) -> None:
        self.model, self.frame = model, model.spec.resize.frame(shape)
        self.window = np.array([0, 0, *self.frame.canvas[::-1]])
        if focus is not None and model.local:
            self.window = _outward(grown(self.frame.to_canvas(focus), margin), model.stride, self.frame.canvas)
        self.resized = self.frame.content != shape

    def needs(self) -> np.ndarray:
        """The part of the photo that shows in the window."""
        return grown(self.frame.to_photo(self.window), 2 * self.resized)

    def boxes(self, boxes: np.ndarray) -> Tensor:
        """Boxes on the photo, in the window's pixels."""
        moved = self.frame.to_canvas(boxes) - np.tile(self.window[:2], 2)
        return torch.tensor(moved, dtype=torch.float, device=self.model.device)

    def canvas(self, images: Tensor, region: np.ndarray) -> Tensor:
        """The window, from the part `region` of the photos [B, 3, h, w]."""
        frame = self.frame
        if self.resized:
            images = _reframed(images, region, np.array([0, 0, *frame.photo[::-1]]), 0)
            antialias = self.model.spec.resize.method == "antialias" and bool(frame.scale.min() < 1)
            images = F.interpolate(images, frame.content, mode="bilinear", antialias=antialias)
            region = np.array([0, 0, *frame.content[::-1]])
        return _reframed(images, region + np.tile(frame.offset, 2), self.window, PAD / 255)


def _reframed(images: Tensor, box: np.ndarray, wanted: np.ndarray, fill: float) -> Tensor:
    """Images that cover `box`, cut or padded to cover `wanted`."""
    left, top, right, bottom = ((box - wanted) * [1, 1, -1, -1]).tolist()
    return F.pad(images, (left, right, top, bottom), value=fill) if left or top or right or bottom else images


class Scene:
    """The views of all the models attacked together, and the region of the photo that they need."""

    def __init__(
        self, models: Sequence[Detector], shape: Shape, focus: np.ndarray | None = None, margin: float = 0
    ) -> None:
        self.shape, self.device = shape, models[0].device
        self.views = [View(model, shape, focus, margin) for model in models]
        needs = np.array([view.needs() for view in self.views])
        # Cut on JPEG's grid, so that compressing the region is compressing the photo.
        self.region = _outward(np.r_[needs[:, :2].min(0), needs[:, 2:].max(0)], 16, shape)

    def crop(self, photos: Sequence[np.ndarray]) -> Tensor:
        """The region of 8-bit photos, as levels [B, 3, h, w] on the device."""
        return as_levels([photo[slices(self.region)] for photo in photos], self.device)

    def paste(self, photo: np.ndarray, image: Tensor) -> np.ndarray:
        """A copy of an 8-bit photo with its region replaced by an image [3, h, w] in [0, 1]."""
        pasted = photo.copy()
        pasted[slices(self.region)] = as_bytes(image)
        return pasted


def as_levels(photos: Sequence[np.ndarray], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack(photos)).to(device).permute(0, 3, 1, 2).float()


def as_bytes(image: Tensor) -> np.ndarray:
    return (image.detach() * 255).round_().clamp_(0, 255).byte().permute(1, 2, 0).cpu().numpy()


@dataclass(frozen=True)
class Victim:
    """A photo, and the copy of it that is optimised.

    A model sees few of the pixels of a photo twice the size of its canvas or more. Such a photo is attacked at the
    canvas's size, and the change is then enlarged, which also makes it independent of who resizes the photo.
    """

    photo: np.ndarray
    work: np.ndarray

    @staticmethod
    def of(photo: np.ndarray, models: Sequence[Detector]) -> "Victim":
        shape = working_shape(photo.shape[:2], models)
        work = models[0].spec.resize.scaled(photo, shape)
        return Victim(photo, work if work.dtype == np.uint8 else work.round().astype(np.uint8))

    def enlarged(self, work: np.ndarray, smooth: bool = False) -> np.ndarray:
        """The photo, changed as `work` is."""
        if self.work.shape == self.photo.shape:
            return work
        method = cv2.INTER_LINEAR if smooth else cv2.INTER_NEAREST_EXACT
        change = cv2.resize(work.astype(np.int16) - self.work, self.photo.shape[1::-1], interpolation=method)
        return cv2.add(self.photo, change, dtype=cv2.CV_8U)


def working_shape(shape: Shape, models: Sequence[Detector]) -> Shape:
    content = np.max([model.spec.resize.frame(shape).content for model in models], 0)
    if max(shape) < 2 * content.max():
        return shape
    return min(shape[0], int(content[0])), min(shape[1], int(content[1]))
