"""Average precision over IoU 0.5 to 0.95, by pycocotools, in percent."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from advtools.models.detections import CROWD, Detections, area, sides
from advtools.names import canonical


def _as_coco(photos: Sequence[Detections], classes: list[str], masks: bool) -> COCO:
    """Built by hand, since `loadRes` fails on the empty list that a perfect attack gives."""
    notes: list[dict[str, Any]] = []
    for number, found in enumerate(photos, 1):
        for row, (box, score, label) in enumerate(zip(found.boxes, found.scores, found.labels)):
            mask = found.masks[row] if masks else None
            if canonical(label) in classes and (mask or not masks):
                place = {"id": len(notes) + 1, "image_id": number, "category_id": classes.index(canonical(label)) + 1}
                shape = {"bbox": [*box[:2], *sides(box)], "area": float(rle.area(mask) if mask else area(box))}
                notes.append(
                    place | shape | {"segmentation": mask, "score": float(score), "iscrowd": int(score == CROWD)}
                )
    coco = COCO()
    coco.dataset = {
        "images": [{"id": i + 1, "height": 0, "width": 0} for i in range(len(photos))],
        "categories": [{"id": i + 1} for i in range(len(classes))],
        "annotations": notes,
    }
    coco.createIndex()
    return coco


def average_precision(truth: Sequence[Detections], found: Sequence[Detections], masks: bool = False) -> float | None:
    """None when the reference holds no object, or with `masks` when either side has none to give."""
    classes = sorted({canonical(label) for photo in truth for label in photo.labels})
    if not classes or (masks and any(len(photo) and not photo.masks for photo in (*truth, *found))):
        return None
    with contextlib.redirect_stdout(io.StringIO()):
        run = COCOeval(_as_coco(truth, classes, masks), _as_coco(found, classes, masks), "segm" if masks else "bbox")
        run.params.areaRng, run.params.areaRngLbl, run.params.maxDets = [[0, 1e12]], ["all"], [100]
        run.evaluate()
        run.accumulate()
    precision = run.eval["precision"]
    return 100 * float(np.mean(precision[precision > -1])) if (precision > -1).any() else None
