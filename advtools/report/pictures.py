"""Pictures of results: boxes and masks, the amplified perturbation, attention and clothes."""

import zlib
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from advtools.models.detections import Detections, decode_mask, slices
from advtools.models.spec import Frame

HIGHLIGHT = (220, 40, 40)
_COLOURS = [(0, 114, 178), (0, 140, 100), (120, 80, 190), (170, 110, 0), (70, 100, 120)]


def thumbnail(pixels: np.ndarray, side: int = 480) -> np.ndarray:
    """The picture with its long side at `side`."""
    scale = side / max(pixels.shape[:2])
    size = [max(1, round(own * scale)) for own in pixels.shape[1::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_NEAREST)


def tinted(
    pixels: np.ndarray, mask: np.ndarray, colour: Sequence[int] = (0, 200, 120), strength: float = 0.55
) -> np.ndarray:
    inside = cv2.resize(mask.astype(np.uint8), pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST) > 0
    return np.where(inside[..., None], pixels * (1 - strength) + np.multiply(colour, strength), pixels).astype(np.uint8)


def annotated(pixels: np.ndarray, found: Detections, target: str, side: int = 480) -> np.ndarray:
    """A thumbnail with boxes, names and any masks. The class `target` is red."""
    small = thumbnail(pixels, side)
    for mask in filter(None, found.masks):
        small = tinted(small, decode_mask(mask), HIGHLIGHT, 0.35)
    image, font = Image.fromarray(small), ImageFont.load_default(max(12, side // 36))
    draw = ImageDraw.Draw(image)
    boxes = found.boxes * side / max(pixels.shape[:2])
    for row in np.argsort(found.is_a(target), kind="stable"):
        label, (left, top, right, bottom) = found.labels[row], boxes[row].tolist()
        colour = HIGHLIGHT if label == target else _COLOURS[zlib.crc32(label.encode()) % len(_COLOURS)]
        draw.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=2)
        text = f"{' '.join(label.split())} {found.scores[row]:.2f}"
        at = (max(2, min(left + 2, image.width - draw.textlength(text, font) - 2)), top + 1)
        x0, y0, x1, y1 = draw.textbbox(at, text, font)
        draw.rectangle((x0 - 2, y0 - 2, x1 + 2, y1 + 2), colour)
        draw.text(at, text, "white", font)
    return np.asarray(image)


def amplified(delta: np.ndarray) -> np.ndarray:
    """A perturbation stretched over the whole range; grey is no change."""
    return cv2.convertScaleAbs(
        delta.astype(np.int16), alpha=127 / max(1, int(np.abs(delta.astype(np.int16)).max())), beta=128
    )


def heat_map(pixels: np.ndarray, maps: Sequence[np.ndarray], frame: Frame) -> np.ndarray:
    """A photo under the sum of maps that cover its canvas."""
    heat = sum(cv2.resize(values, frame.canvas[::-1]) for values in maps)
    heat = np.asarray(heat)[slices(frame.box)]
    levels = cv2.resize(cv2.normalize(heat, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U), pixels.shape[1::-1])
    return cv2.addWeighted(
        pixels, 0.45, cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB), 0.65, 0
    )


def side_by_side(*pictures: np.ndarray) -> np.ndarray:
    height = max(picture.shape[0] for picture in pictures)
    return np.hstack([np.pad(p, [(0, height - len(p)), (0, 6), (0, 0)], constant_values=255) for p in pictures])[:, :-6]
