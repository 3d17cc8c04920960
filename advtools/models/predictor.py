"""The normal prediction path, from 8-bit pixels to detections. It needs no torch, and serves every backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from advtools.batching import grouped
from advtools.models.detections import Detections, encode_mask, iou, sides
from advtools.models.spec import Frame, Spec

# From a canvas and a confidence to boxes [N, 4], scores [N] and class numbers [N]; then, for a segmenter,
# either coefficients [N, P] and prototypes [P, h, w], or each box's own mask probabilities [N, h, w].
type Graph = Callable[[np.ndarray, float], Sequence[np.ndarray]]
type Maps = Sequence[Any]  # the inputs [C, h, w] of a model's `surrounded` layers: arrays, or tensors on its device
BATCH = 64


@dataclass(frozen=True)
class Predictor:
    spec: Spec
    graph: Graph
    provider: str
    # From photos whose canvases are of one shape to each one's boxes, scores and class numbers, where that is faster.
    batch: Callable[[Sequence[np.ndarray], float], Sequence[Sequence[np.ndarray]]] | None = None
    maps: bool = False  # whether the outputs end with a photo's `Maps`

    def detect(self, pixels: np.ndarray, conf: float = 0.5, masks: str | None = None) -> Detections:
        """The objects above `conf`, best first. Those of the class `masks` get masks, if the model has any."""
        canvas, frame = self.spec.resize.canvas(pixels)
        return self._final(self.graph(canvas, conf), frame, conf, masks)

    def survey(self, photos: Sequence[np.ndarray], conf: float = 0.5) -> list[tuple[Detections, Maps]]:
        """`detect` for each photo, without masks; and its maps, if this predictor gives them."""
        resize, found = self.spec.resize, dict[int, Sequence[Any]]()
        frames = [resize.frame(photo.shape[:2]) for photo in photos]
        for rows in grouped(range(len(photos)), lambda row: frames[row].canvas, BATCH):
            own = [photos[row] for row in rows]
            each = self.batch(own, conf) if self.batch else [self.graph(resize.canvas(one)[0], conf) for one in own]
            found |= dict(zip(rows, each))
        return [
            (self._final(found[row], frame, conf), found[row][-1] if self.maps else ())
            for row, frame in enumerate(frames)
        ]

    def _final(self, outputs: Sequence[np.ndarray], frame: Frame, conf: float, masks: str | None = None) -> Detections:
        boxes, scores, classes, *parts = outputs
        rows = self._suppress(boxes, scores, classes, conf)
        labels = [self.spec.names[number] for number in classes[rows]]
        placed = frame.clip(frame.to_photo(boxes[rows].astype(float)))
        codes = []
        if masks and self.spec.masks:
            codes = [
                encode_mask(self._mask(parts, row, boxes[row], frame)) if label == masks else None
                for row, label in zip(rows, labels)
            ]
        return Detections(placed, scores[rows].astype(float), labels, codes)

    def _suppress(self, boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, conf: float) -> np.ndarray:
        rows = np.argsort(-scores, kind="stable")[: min(30_000, int((scores > conf).sum()))]
        if self.spec.nms is None or not len(rows):
            return rows[: self.spec.most]
        if self.spec.fast_nms:
            keep = np.zeros(len(scores), bool)
            for number in np.unique(classes[rows]):
                group = rows[classes[rows] == number][:200]
                keep[group] = np.triu(iou(boxes[group], boxes[group]), 1).max(0) <= self.spec.nms
            return rows[keep[rows]][: self.spec.most]
        apart = boxes[rows, :2] + 1e5 * classes[rows, None]  # so that boxes of different classes never overlap
        sized = np.hstack([apart, sides(boxes[rows])])
        rows = rows[cv2.dnn.NMSBoxes(sized.tolist(), scores[rows].tolist(), 0, self.spec.nms)]
        return rows[: self.spec.most]

    def _mask(self, parts: Sequence[np.ndarray], row: int, box: np.ndarray, frame: Frame) -> np.ndarray:
        """Sample a low-resolution map, which covers `extent` of the photo, at the photo's pixels inside the box."""
        if self.spec.masks == "prototypes":
            values = np.einsum("p,phw->hw", parts[0][row], parts[1])
            extent = frame.to_photo(np.array([0, 0, *frame.canvas[::-1]]))
            if self.spec.fast_nms:  # YOLACT crops probabilities one cell outside the box, and then enlarges them
                cell, places = frame.canvas[0] / len(values), np.arange(len(values))
                across, down = ((places >= box[i] / cell - 1) & (places < box[i + 2] / cell + 1) for i in (0, 1))
                values = np.where(down[:, None] & across, np.tanh(values / 2), np.float32(-1))
                box = box + np.array([-3, -3, 3, 3]) * cell
        else:
            values, extent = np.pad(parts[0][row], 1) - 0.5, frame.to_photo(box)
            extent = extent + np.array([-1, -1, 1, 1]) * np.tile(sides(extent), 2) / (len(values) - 2)
        left, top, right, bottom = frame.clip(frame.to_photo(box)).round().astype(int)
        mask = np.zeros(frame.photo, np.uint8, order="F")
        if right > left and bottom > top:
            step = np.divide(values.shape[::-1], sides(extent))
            matrix = np.c_[np.diag(step), (np.array([left, top]) + 0.5 - extent[:2]) * step - 0.5]
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            size = (right - left, bottom - top)
            mask[top:bottom, left:right] = cv2.warpAffine(values, matrix, size, None, flags, cv2.BORDER_REPLICATE) > 0
        return mask
