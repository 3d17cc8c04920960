"""How a photo reaches a model during an attack: differentiably, and cropped to the part that matters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advtools.files.images import Shape
from advtools.models.contract import Detector
from advtools.models.detections import sides, slices
from advtools.models.spec import PAD, Frame


def _outward(box: np.ndarray, grid: int, shape: Shape) -> np.ndarray:
    """The smallest box on the grid that holds `box`, inside an image of this shape."""
    snapped = np.r_[np.floor(box[:2] / grid), np.ceil(box[2:] / grid)] * grid
    return snapped.clip(0, shape[::-1] * 2).astype(int)


def grown(box: np.ndarray, margin: float | np.ndarray) -> np.ndarray:
    return np.r_[box[:2] - margin, box[2:] + margin]


# From a model and where a photo lies on its canvas to the part of the canvas that is attacked.
type Window = Callable[[Detector, Frame], np.ndarray]


def around(box: np.ndarray, margin: float) -> Window:
    """A box on the photo, and at least `margin` canvas pixels all round it."""
    return lambda model, frame: _outward(grown(frame.to_canvas(box), margin), model.stride, frame.canvas)


def centred(box: np.ndarray, size: np.ndarray) -> Window:
    """As near a box on the photo as the grid allows; `size` is width and height, in lengths of the canvas."""

    def window(model: Detector, frame: Frame) -> np.ndarray:
        cells = np.array(frame.canvas[::-1]) // model.stride
        extent = np.minimum(np.maximum((size * cells.max()).round(), 5), cells)
        corner = (frame.to_canvas(box).reshape(2, 2).mean(0) / model.stride - extent / 2).round()
        corner = corner.clip(0, cells - extent)
        return (np.r_[corner, corner + extent] * model.stride).astype(int)

    return window


class View:
    """One model's window on photos of one shape: the whole canvas unless a `window` is given."""

    def __init__(self, model: Detector, shape: Shape, window: Window | None = None) -> None:
        self.model, self.frame = model, model.spec.resize.frame(shape)
        whole = np.array([0, 0, *self.frame.canvas[::-1]])
        self.window = window(model, self.frame) if window and model.local else whole
        self.size = tuple(sides(self.window).tolist())
        self.resized, self.cropped = self.frame.content != shape, bool((self.window != whole).any())
        self.weights: list[Tensor] = []

    def needs(self) -> np.ndarray:
        """The part of the photo that shows in the window."""
        return grown(self.frame.to_photo(self.window), 2 * self.resized)

    def moved(self, boxes: np.ndarray) -> np.ndarray:
        """Boxes on the photo, in the window's pixels."""
        return self.frame.to_canvas(boxes) - self.window[[0, 1, 0, 1]]

    def holds(self, boxes: np.ndarray) -> np.ndarray:
        """Whether the window can report these boxes on the photo: an object is reported from its middle."""
        moved = self.moved(boxes)
        middles = (moved[..., :2] + moved[..., 2:]) / 2
        return ((middles >= 0) & (middles <= self.size)).all(-1)

    def boxes(self, boxes: np.ndarray) -> Tensor:
        return torch.tensor(self.moved(boxes), dtype=torch.float, device=self.model.device)

    def canvas(self, images: Tensor, region: np.ndarray) -> Tensor:
        """The window, from the part `region` of the photos [B, 3, h, w]."""
        frame, content = self.frame, self.frame.box
        if not self.resized:
            return _reframed(images, region + content[[0, 1, 0, 1]], self.window, PAD / 255)
        if not self.cropped:
            images = _reframed(images, region, np.array([0, 0, *frame.photo[::-1]]), 0)
            return _reframed(self._scaled(images, frame.content), content, self.window, PAD / 255)
        # Resizing is one matrix for the rows and one for the columns, of which a window needs a small part.
        shown = self.window.clip(content[[0, 1, 0, 1]], content[[2, 3, 2, 3]])
        self.weights = self.weights or [
            self._scaled(torch.eye(side, device=images.device)[None, None, :, cut], (new, cut.stop - cut.start))[
                0, 0, own
            ]
            for side, new, cut, own in zip(
                frame.photo, frame.content, slices(region), slices(shown - content[[0, 1, 0, 1]])
            )
        ]
        return _reframed(self.weights[0] @ images @ self.weights[1].T, shown, self.window, PAD / 255)

    def _scaled(self, images: Tensor, shape: Shape) -> Tensor:
        antialias = self.model.spec.resize.method == "antialias" and bool(self.frame.scale.min() < 1)
        return F.interpolate(images, shape, mode="bilinear", antialias=antialias)


def _reframed(images: Tensor, box: np.ndarray, wanted: np.ndarray, fill: float) -> Tensor:
    """Images that cover `box`, cut or padded to cover `wanted`."""
    left, top, right, bottom = ((box - wanted) * [1, 1, -1, -1]).tolist()
    return F.pad(images, (left, right, top, bottom), value=fill) if left or top or right or bottom else images


def confined(canvas: Tensor, window: np.ndarray) -> Tensor:
    """The same canvases, with a gradient in the window alone."""
    place, fixed = (..., *slices(window)), canvas.detach().clone()
    fixed[place] = canvas[place]
    return fixed


class Scene:
    """The views of all the models attacked together, and the region of the photo that they need."""

    def __init__(self, models: Sequence[Detector], shape: Shape, window: Window | None = None, grid: int = 16) -> None:
        """On JPEG's `grid`, compressing the region is compressing the photo."""
        self.shape, self.device = shape, models[0].device
        self.views = [View(model, shape, window) for model in models]
        needs = np.array([view.needs() for view in self.views])
        self.region = _outward(np.r_[needs[:, :2].min(0), needs[:, 2:].max(0)], grid, shape)

    def crop(self, photos: Sequence[np.ndarray]) -> Tensor:
        """The region of 8-bit photos, as levels [B, 3, h, w] on the device."""
        return as_levels([photo[slices(self.region)] for photo in photos], self.device)

    def paste(self, photo: np.ndarray, image: Tensor) -> np.ndarray:
        """A copy of an 8-bit photo with its region replaced by an image [3, h, w] in [0, 1]."""
        return self.pasted(photo, as_bytes(image))

    def pasted(self, photo: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """The same, from the top left corner of 8-bit pixels."""
        pasted = photo.copy()
        part = pasted[slices(self.region)]
        part[:] = pixels[: len(part), : part.shape[1]]
        return pasted


def as_levels(photos: Sequence[np.ndarray] | np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.asarray(photos)).to(device).permute(0, 3, 1, 2).float()


def as_bytes(images: Tensor) -> np.ndarray:
    """[..., 3, h, w] in [0, 1] as 8-bit [..., h, w, 3]."""
    return (images.detach() * 255).round_().clamp_(0, 255).byte().movedim(-3, -1).contiguous().cpu().numpy()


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
